"""Making shell scripts that were saved on Windows runnable."""

import codecs

from pytest_benchflow.core.files import decode


def clean_script(data: bytes) -> bytes:
    """Return a script without its byte order mark, and with LF line ends if its first line ends in CRLF.

    A script whose first line ends in LF keeps its line ends: any CR further down is data.
    """
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return decode(data, "replace").encode()
    data = data.removeprefix(codecs.BOM_UTF8)
    first_line = data.partition(b"\n")[0]
    return data.replace(b"\r\n", b"\n") if first_line.endswith(b"\r") else data
