"""The things that an attacker can control. A new one is a subclass of Threat, and one line here."""

from attacks.threats import everyday, gallery, pixels, text, upload
from attacks.threats.threat import Threat

THREATS: dict[str, type[Threat]] = {
    threat.name: threat
    for threat in (
        pixels.Pixels,
        upload.Upload,
        everyday.Everyday,
        text.Text,
        gallery.PlantedPictures,
    )
}
