"""Tables and a chart for docs/performance.md."""

import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"


@dataclass(frozen=True)
class Ratios:
    """One for each round."""

    values: Sequence[float]

    @classmethod
    def of(cls, ours: Sequence[float], theirs: Sequence[float]) -> "Ratios":
        return cls([a / b for a, b in zip(ours, theirs, strict=True)])

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        spread = f" ({min(self.values):.2f}–{max(self.values):.2f})" if len(self.values) > 1 else ""
        return f"**{self.median:.2f}**{spread}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def publish(section: str, text: str) -> None:
    """Replaces what stands between the section's two marks in the page."""
    page, mark = DOCS / "performance.md", f"<!-- {section} -->"
    changed, found = re.subn(f"(?s){mark}.*{mark}", lambda _: f"{mark}\n{text}\n\n{mark}", page.read_text())
    if not found:
        raise SystemExit(f"{page} has no pair of {mark}")
    page.write_text(changed)


LEFT, PANEL, TOP, PITCH = 230, 300, 56, 46


def chart(title: str, peers: Mapping[str, Mapping[str, tuple[Ratios, Ratios]]]) -> str:
    """An SVG with a panel for each peer and two bars for each model, whose whiskers span the rounds."""
    names = list(next(iter(peers.values())))
    longest = max(max(it.values) for models in peers.values() for pair in models.values() for it in pair)
    unit, bottom = (PANEL - 50) / longest, TOP + PITCH * len(names)
    parts = [f'<text x="12" y="22" font-weight="bold">{title}</text>']
    for index, name in enumerate(names):
        parts.append(f'<text x="{LEFT - 10}" y="{TOP + PITCH * index + 22}" text-anchor="end">{name}</text>')
    for panel, (peer, models) in enumerate(peers.items()):
        left = LEFT + PANEL * panel
        for index, (prefill, decode) in enumerate(models.values()):
            y = TOP + PITCH * index
            parts += [bar(left, y, unit, "prefill", prefill), bar(left, y + 18, unit, "decode", decode)]
        parts += [
            f'<path d="M{left + unit:.0f} {TOP - 8}V{bottom}" stroke="black" stroke-dasharray="3"/>',
            f'<text x="{left + unit:.0f}" y="{TOP - 13}" text-anchor="middle">{peer}</text>',
        ]
    size = f'width="{LEFT + PANEL * len(peers)}" height="{bottom + 6}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def bar(left: int, top: int, unit: float, kind: str, ratios: Ratios) -> str:
    colour = {"prefill": "#1f6feb", "decode": "#bc4c00"}[kind]
    low, high = (left + unit * end(ratios.values) for end in (min, max))
    return (
        f'<rect x="{left}" y="{top}" width="{unit * ratios.median:.0f}" height="16" fill="{colour}"/>'
        f'<text x="{left + 5}" y="{top + 12}" fill="white" font-size="11">{kind}</text>'
        f'<path d="M{low:.0f} {top + 8}H{high:.0f}" stroke="black" stroke-width="2"/>'
        f'<text x="{high + 6:.0f}" y="{top + 13}">{ratios.median:.2f}</text>'
    )
