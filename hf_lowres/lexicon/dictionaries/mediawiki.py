"""A client of the MediaWiki Action API, with sequential requests, a User-Agent header and exponential backoff."""

import json
from collections.abc import Iterator
from http.client import HTTPException
from time import sleep
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urlencode
from urllib.request import Request, urlopen

import regex

from hf_lowres import __version__
from hf_lowres.errors import UserError, summarize_error
from hf_lowres.progress import log

MAX_REQUESTS = 10_000
MAX_RESPONSE_BYTES = 20_000_000
_RETRY_DELAYS_SECONDS = (5, 10, 20, 40, 80)
_MAX_RETRY_AFTER_SECONDS = 600
_TIMEOUT_SECONDS = 60
_COMMON_PARAMETERS = {"action": "query", "format": "json", "formatversion": "2", "maxlag": "5"}
_URL_HINT = "Give --api-url as in https://HOST/w/api.php."


class MediaWikiApiError(UserError):
    """An `error` object in an API response. `code` is its error code."""

    def __init__(self, url: str, error: dict[str, Any]) -> None:
        self.code = error.get("code")
        super().__init__(
            f"{url} returned an error: {str(error.get('info'))[:200]} ({self.code}). Check the category's name."
        )


class _RetryableError(Exception):
    def __init__(self, cause: str, retry_after: str | None = None) -> None:
        super().__init__(cause)
        self.retry_after_seconds = int(retry_after) if retry_after and retry_after.isdecimal() else 0


class MediaWiki:
    """A client of one wiki.

    Args:
        url: The URL of the wiki's `api.php`.
        contact: An e-mail address or URL to include in the User-Agent header.
    """

    def __init__(self, url: str, contact: str | None = None) -> None:
        if not regex.fullmatch(r"https?://(?:(?![?#@])[!-~])+", url):
            raise UserError(f"'{url}' is not a valid API URL. {_URL_HINT}")
        self.url = url
        self._response_count = 0
        contact_suffix = f"; {quote(contact, safe='@:/+ ')}" if contact else ""
        self._user_agent = f"hf-lowres/{__version__} (dictionary bot{contact_suffix}) Python-urllib"

    def iterate_pages(self, **parameters: str) -> Iterator[dict[str, Any]]:
        """Yield the pages of a query and its continuations. A page repeats if its properties span several responses."""
        continuation: dict[str, Any] = {}
        while True:
            response = self._request_with_retries(_COMMON_PARAMETERS | parameters | continuation)
            # A response without pages can still have a continuation.
            yield from response.get("query", {}).get("pages", [])
            if "continue" not in response:
                return
            if response["continue"] == continuation:
                raise UserError(f"{self.url} returned the same continuation token twice. Try again later.")
            continuation = response["continue"]

    def _request_with_retries(self, parameters: dict[str, Any]) -> dict[str, Any]:
        if self._response_count >= MAX_REQUESTS:
            raise UserError(
                f"The category needs over {MAX_REQUESTS:,} requests. Lower --depth, or choose a smaller category."
            )
        delays = iter(_RETRY_DELAYS_SECONDS)
        while True:
            try:
                return self._send_request(parameters)
            except _RetryableError as error:
                delay = next(delays, None)
                if delay is None or error.retry_after_seconds > _MAX_RETRY_AFTER_SECONDS:
                    raise UserError(f"{self.url} is still unavailable ({error}). Try again later.") from error
                delay = max(delay, error.retry_after_seconds)
                log.info("The wiki is unavailable (%s). Retrying in %d seconds.", error, delay)
                sleep(delay)

    def _send_request(self, parameters: dict[str, Any]) -> dict[str, Any]:
        try:
            request = Request(f"{self.url}?{urlencode(parameters)}", headers={"User-Agent": self._user_agent})
            with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                body = response.read(MAX_RESPONSE_BYTES + 1)
                retry_after = response.headers["Retry-After"]
                if len(body) <= MAX_RESPONSE_BYTES and response.length:
                    raise ConnectionError("The response was truncated")
        except HTTPError as error:
            if error.code == 429 or error.code >= 500:
                raise _RetryableError(f"HTTP {error.code}", error.headers["Retry-After"]) from error
            hint = "Identify yourself with --contact and your e-mail address." if error.code == 403 else _URL_HINT
            raise UserError(f"{self.url} returned HTTP {error.code}. {hint}") from error
        except (OSError, HTTPException, ValueError) as error:
            # A failure of the first request is not retried, because the URL is probably wrong.
            if self._response_count:
                raise _RetryableError(summarize_error(error)) from error
            raise UserError(
                f"Cannot reach {self.url}: {summarize_error(error)}. Check the connection, --src-lang and --api-url."
            ) from error
        self._response_count += 1
        payload = self._parse_response(body)
        if api_error := payload.get("error"):
            if api_error.get("code") in ("maxlag", "ratelimited"):
                raise _RetryableError(api_error["code"], retry_after)
            raise MediaWikiApiError(self.url, api_error)
        return payload

    def _parse_response(self, body: bytes) -> dict[str, Any]:
        if len(body) > MAX_RESPONSE_BYTES:
            raise UserError(f"{self.url} sent over {MAX_RESPONSE_BYTES / 1e6:.0f} MB in one response. {_URL_HINT}")
        try:
            payload = json.loads(body)
            pages = payload.get("query", {}).get("pages", [])
            if isinstance(pages, list) and isinstance(payload.get("error", {}), dict):
                return payload
        except (ValueError, AttributeError):
            pass
        raise UserError(f"{self.url} did not return an API response of MediaWiki 1.26 or later. {_URL_HINT}")
