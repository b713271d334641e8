"""Reports nightly results: in files that others may read at any moment, and to a webhook."""

import html
import os
import time
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import urllib3

from autotune.errors import BadInput
from autotune.records import Night
from autotune.report import documents, markdown
from autotune.report.metrics import metrics_text

UNREACHED = {
    urllib3.exceptions.NameResolutionError: "its host's name is not known",
    urllib3.exceptions.NewConnectionError: "no connection could be made",
    urllib3.exceptions.TimeoutError: "it did not answer in time",
    urllib3.exceptions.SSLError: "TLS failed, as it does for a certificate that is not trusted",
    urllib3.exceptions.ProxyError: "the proxy failed",
    urllib3.exceptions.ResponseError: "it stayed busy",
    urllib3.exceptions.ProtocolError: "it broke off the connection",
}


@dataclass
class Notices:
    summary: Path | None
    metrics: Path | None
    webhook: str | None
    posts: bool = True  # if not, the webhook is only checked
    _faults: dict[Path, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.webhook:
            _check_webhook(self.webhook)

    def write(self, nights: Sequence[Night]) -> None:
        """Write the summary and the metrics. A failure is only noted, so that studies go on."""
        summary, metrics = markdown.nights(nights), metrics_text(nights, time.time())
        for path, text in {self.summary: summary, self.metrics: metrics}.items():
            if path is None:
                continue
            try:
                write_whole(path, text)
                self._faults.pop(path, None)
            except OSError as error:
                self._faults[path] = f"cannot write {path}: {error.strerror}"

    def finish(self, nights: Sequence[Night]) -> list[str]:
        """Post the results to the webhook, and list what could not be written or posted."""
        lines = []
        for night in nights:
            lines.append(f"{night.study}: {night.action}: {night.reason}")
            if night.attention:
                others = [words for words in night.attention if words != night.reason]
                lines.append(
                    f"{night.study} needs a person{': ' if others else ''}{'; '.join(others)}"
                )
        # Chat services show `text`, and read <...> in it as a link or a mention.
        text = html.escape("\n".join(lines), quote=False)
        body = documents.nights(nights) | {"text": text}
        fault = _post(self.webhook, body) if self.webhook and self.posts else None
        return [*self._faults.values(), *filter(None, [fault])]


def write_whole(path: Path, text: str) -> None:
    """Write a file atomically, so that a reader sees either the old text or the new."""
    if path.exists() and not path.is_file():  # such as /dev/stdout
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _check_webhook(url: str) -> None:
    """Refuse a webhook that is not a URL, without quoting it: its path is often a secret."""
    try:
        parts = urllib3.util.parse_url(url)
        sound = parts.scheme in ("http", "https") and bool(parts.host)
    except ValueError:
        sound = False
    if not sound:
        raise BadInput("--webhook", "this is not a URL", "write https://HOST/PATH")


def _post(url: str, body: dict[str, Any]) -> str | None:
    """Post JSON to a URL, with retries, and return what went wrong, if anything."""
    parts = urllib3.util.parse_url(url)
    bypass = urllib.request.proxy_bypass(parts.host or "")
    proxy = None if bypass else urllib.request.getproxies().get(parts.scheme or "")
    retries = urllib3.Retry(
        2, redirect=False, backoff_factor=1, allowed_methods=None, status_forcelist=(429, 502, 503)
    )
    try:
        with urllib3.ProxyManager(proxy) if proxy else urllib3.PoolManager() as pool:
            auth = urllib3.make_headers(basic_auth=parts.auth)
            reply = pool.request("POST", url, json=body, headers=auth, retries=retries, timeout=10)
    except urllib3.exceptions.HTTPError as error:
        cause = getattr(error, "reason", error)  # its message may quote the URL, which is a secret
        words = next((w for kind, w in UNREACHED.items() if isinstance(cause, kind)), "it failed")
        return f"the webhook was not reached: {words}"
    return None if reply.status < 300 else f"the webhook answered HTTP {reply.status}"
