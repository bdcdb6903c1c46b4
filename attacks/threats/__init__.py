"""The things that an attacker can control. A new one is a subclass of Threat, which is named here."""

from attacks.threats import everyday, gallery, pixels, text, upload
from attacks.threats.threat import Threat

_ALL = (pixels.Pixels, upload.Upload, everyday.Everyday, text.Text, gallery.PlantedPictures)
THREATS: dict[str, type[Threat]] = {threat.name: threat for threat in _ALL}
