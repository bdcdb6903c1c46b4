"""Attacks on a run's retrievers. They check certificates; they prove nothing safe.

A threat (`threats/`) says what an attacker controls. It proposes changes, with the help of an optimiser, to a victim
(`victims.py`): one retriever bound to one query. The victim's true pipeline says whether a change has won, and the
referee (`referee.py`) whether that contradicts a certificate.
"""
