"""Brings the changelog and the examples into the site. In the repository they lie outside docs/."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent


def on_files(files: Files, config: Any) -> Files:
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "CHANGELOG.md", content=changelog))
    for example in ROOT.glob("examples/**/*.py"):
        path = example.relative_to(ROOT).as_posix()
        page = f"# {path}\n\n````python\n{example.read_text('utf-8')}````\n"
        files.append(File.generated(config, f"{path}.md", content=page))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Each link to those now climbs one folder less."""
    markdown = markdown.replace("../CHANGELOG.md", "CHANGELOG.md")
    return markdown.replace("../examples/", "examples/").replace(".py)", ".py.md)")
