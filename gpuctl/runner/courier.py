"""Delivers one notification. The daemon starts it. For a job, it is that job's owner by the time that `main` runs.

Its last line on stderr says why it failed.
"""

import email.policy
import email.utils
import encodings.idna  # sockets would import it later, with the user's rights
import encodings.utf_16_le  # noqa: F401 (likewise)
import http.client
import os
import pwd
import re
import smtplib
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from email.generator import BytesGenerator  # noqa: F401 (likewise)
from email.message import EmailMessage
from typing import Any

from gpuctl.client import labels, logfile
from gpuctl.protocol import smallpack
from gpuctl.protocol.replies import Job, Message
from gpuctl.protocol.units import printable, shorten
from gpuctl.runner import webhooks
from gpuctl.views import job as job_view
from gpuctl.views.text import command_line, public, ref

TAIL_LINES, TAIL_BYTES = 20, 1 << 16
ANSWER_SECONDS = 20
NOBODY = 65534
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_HEADLINES = {"done": "is done", "failed": "failed", "timeout": "ran out of time"}


def main(order: Message) -> None:
    """Everyone can read a job's events, so the reason for a failure names no webhook and no recipient."""
    try:
        if "news" in order:
            _send_news(order)
        else:
            _notify(order)
    except urllib.error.HTTPError as error:
        sys.exit(f"the server answered {error.code}")
    except smtplib.SMTPRecipientsRefused as error:
        codes = sorted({str(code) for code, _ in error.recipients.values()})
        sys.exit(f"the relay refused every address, with {' and '.join(codes)}")
    except subprocess.TimeoutExpired as error:
        sys.exit(f"{order['sendmail']} did not finish in {error.timeout:.0f}s")
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        said = str(error) if isinstance(error, smtplib.SMTPException) else getattr(cause, "strerror", None)
        sys.exit(said or type(cause).__name__)


def _give_up_root(environment: dict[bytes, bytes]) -> None:
    if os.getuid() == 0:
        os.setgroups([])
        os.setresgid(NOBODY, NOBODY, NOBODY)
        os.setresuid(NOBODY, NOBODY, NOBODY)
    os.environb.clear()
    os.environb.update({b"PATH": b"/usr/sbin:/usr/bin:/sbin:/bin", **environment})


def _send_news(order: Message) -> None:
    """Of a booking."""
    news = order["news"]
    _give_up_root({})
    subject = printable(f"{news['host']}: {shorten(news['text'], 100)}")
    zone = time.strftime("%Z")
    body = f"{printable(news['text'])}\n\nTimes are the machine's own, now {zone}. See `gpuctl reserve --list`.\n"
    _mail(order, news, [], subject, body)


def _notify(order: Message) -> None:
    job: Job = order["job"]
    contact = smallpack.unpackb(order["payload"])["contact"]
    tail = _last_lines(order["log"]) if order["log"] else None
    _give_up_root(contact["environment"])
    time.tzset()  # the owner's TZ is among those variables
    labels.label({"job": job}, None)

    what = "has started" if order["occasion"] == "start" else _HEADLINES.get(job["state"], f"was {job['state']}")
    subject = printable(
        f"{job['host']}: job {ref(job)} {what}: {shorten(job['name'] or command_line(job['command']), 80)}"
    )
    facts = job_view.render(job, order["now"])
    body = f"{subject}\n\n{facts}"
    body += f"\n{webhooks.LOG_HEADING}\n\n{tail}\n" if tail else ""
    if order["channel"] == "mail":
        _mail(order, job, contact["mail"], subject, body)
    else:
        document = {"text": body, "event": order["occasion"], "job": public(job), "log_tail": tail}
        _post(contact["webhook"], *webhooks.body_for(contact["webhook"], subject, facts, document))


def _last_lines(path: bytes) -> str:
    """The end of the log as a terminal would show it, with a progress bar only in its last state."""
    try:
        with logfile.opened(path) as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - TAIL_BYTES))
            text = log.read(TAIL_BYTES).decode(errors="replace")
    except OSError as error:
        return f"(it cannot be read: {error.strerror})"
    lines = _COLOURS.sub("", text).rstrip("\r\n").split("\n")[-TAIL_LINES:]
    return "\n".join(shorten(printable(line.rstrip("\r").rpartition("\r")[2].expandtabs()), 500) for line in lines)


def _own_address(user: str, mail_domain: str | None) -> tuple[str, str | None]:
    """The mailbox, and its domain unless it is local. A directory names users alice@ad.example.org or AD\\alice."""
    mailbox, _, realm = user.rpartition("\\")[2].partition("@")
    if re.search(r'[\s"(),:;<>\[\]]', mailbox):
        mailbox = f'"{email.utils.quote(mailbox)}"'
    return mailbox, mail_domain or realm or None


def _is_another_account(mailbox: str, owner: Mapping[str, Any]) -> bool:
    """AD\\alice need not be the local alice, who must not be sent another person's log."""
    try:
        return bool(mailbox != owner["user"] and pwd.getpwnam(mailbox).pw_uid != owner.get("uid"))
    except KeyError:
        return False


def _mail(order: Message, owner: Mapping[str, Any], recipients: list[str], subject: str, body: str) -> None:
    """`owner` has the host and the user."""
    host = owner["host"]
    mailbox, domain = _own_address(owner["user"], order["mail_domain"])
    own = f"{mailbox}@{domain or host}"
    if not recipients:
        if not domain and _is_another_account(mailbox, owner):
            sys.exit(f"{mailbox} is another account's mailbox; give --mail, or an admin can set `mail_domain`")
        recipients = [own if domain or order["smtp"] else mailbox]
    mail = EmailMessage(email.policy.default)
    mail["From"], mail["To"] = order["mail_from"] or own, ", ".join(recipients)
    # The library would decode "=?...?=" in a job's name, even to a line break.
    mail["Subject"] = subject.replace("=?", "= ?")
    mail["Date"], mail["Message-ID"] = email.utils.formatdate(localtime=True), email.utils.make_msgid(domain=host)
    mail["Auto-Submitted"] = "auto-generated"
    mail.set_content(body, cte="quoted-printable")
    if order["smtp"]:
        server, port = order["smtp"]
        with smtplib.SMTP(server, port, local_hostname=host, timeout=ANSWER_SECONDS) as relay:
            if refused := relay.send_message(mail, to_addrs=recipients):
                print(f"the relay refused {len(refused)} of the addresses", file=sys.stderr)
        return
    if not os.path.exists(order["sendmail"]):
        sys.exit(f"there is no {order['sendmail']}; an admin can install a mail program, or set `smtp`")
    sendmail = [order["sendmail"], "-i", "--", *recipients]
    result = subprocess.run(sendmail, input=mail.as_bytes(), stderr=subprocess.DEVNULL, timeout=2 * ANSWER_SECONDS)
    if result.returncode:
        sys.exit(f"{order['sendmail']} exited with status {result.returncode}")


def _post(url: str, body: bytes, content_type: str) -> None:
    headers = {"Content-Type": content_type, "User-Agent": "gpud"}
    opener = urllib.request.build_opener(_NoRedirects)
    opener.open(urllib.request.Request(url.partition("#")[0], body, headers), timeout=ANSWER_SECONDS).close()


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one with a GET, and the message would be lost without a word."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None
