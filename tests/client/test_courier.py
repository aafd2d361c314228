"""What chat services and mail programs are sent. A stand-in proxy on loopback gets every request."""

import json
import queue
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgpack
import pytest
from aiosmtpd.controller import Controller

from tests.support.harness import PATIENCE, free_port

# Several orders go to one Python, which forks for each, as the imports take most of a delivery's time.
DELIVER = """
import msgpack, os, sys
from gpuctl.runner.courier import main
for order in msgpack.unpackb(sys.stdin.buffer.read()):
    if not os.fork():
        main(order)
        os._exit(0)
    os.wait()
"""
LAST = "CUDA out of memory <!channel> <users/all> @everyone ```"


@pytest.fixture
def order(gpud):
    """An order as the daemon gives it, for a job that failed with a long log."""
    id = gpud.start(1).submit("--name", "träin", "sh", "-c", "exit 3")
    job = gpud.await_state(id, "failed")
    (gpud.folder / "out").write_text(("é<😀&" * 200 + "\n") * 30 + LAST + "\n")
    mail = {"sendmail": "/none", "smtp": None, "mail_from": None, "mail_domain": None}
    return {"job": job, "log": bytes(gpud.folder / "out"), "occasion": "end", "now": job["ended"], **mail}


@pytest.fixture
def proxy():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.calls.put((self.path, self.headers["Content-Type"], body))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls = queue.Queue()
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def deliver(orders, program=DELIVER):
    argv = [sys.executable, "-c", program]
    return subprocess.run(argv, input=msgpack.packb(orders), capture_output=True, timeout=PATIENCE).stderr.decode()


def with_contact(order, channel, webhook=None, **environment):
    contact = {"mail": [], "webhook": webhook, "environment": {k.encode(): v.encode() for k, v in environment.items()}}
    return order | {"channel": channel, "payload": msgpack.packb({"contact": contact})}


def check_discord(kind, body):
    message = json.loads(body)
    assert (message.keys(), message["allowed_mentions"]) == ({"content", "allowed_mentions"}, {"parse": []})
    assert len(message["content"].encode("utf-16-le")) <= 2 * 2000
    assert message["content"].count("```") == 2
    return message["content"]


def check_slack(kind, body):
    (text,) = json.loads(body).values()
    assert (len(text) <= 4000, "<" in text, "&lt;!channel&gt;" in text) == (True, False, True)
    return json.loads(body)["text"]


def check_google_chat(kind, body):
    message = json.loads(body)
    assert (list(message), len(message["text"]) <= 4096, "<users/all>" in message["text"]) == (["text"], True, False)
    return message["text"]


def check_teams(kind, body):
    message = json.loads(body)
    (attachment,) = message["attachments"]
    assert (message["type"], attachment["contentType"]) == ("message", "application/vnd.microsoft.card.adaptive")
    assert (attachment["content"]["type"], len(body) < 28_000) == ("AdaptiveCard", True)
    return json.dumps(attachment["content"]["body"], ensure_ascii=False)


def check_ntfy(kind, body):
    assert (kind, len(body) < 4096, body[:1] == b"{") == ("text/plain; charset=utf-8", True, False)
    return body.decode()


def check_other(kind, body):
    message = json.loads(body)
    assert (kind, list(message)) == ("application/json", ["text", "event", "job", "log_tail"])
    assert len(message["log_tail"].splitlines()) == 20
    return message["text"]


ADDRESSES = {
    "discord.com/api/webhooks/1/secret": check_discord,
    "canary.discordapp.com/api/v10/webhooks/1/secret?thread_id=2": check_discord,
    "hooks.slack.com/services/T/B/secret": check_slack,
    "chat.googleapis.com/v1/spaces/A/messages?key=k&token=t": check_google_chat,
    "lab.webhook.office.com/webhookb2/secret": check_teams,
    "prod-1.westus.logic.azure.com:443/workflows/1/triggers/manual/paths/invoke?sig=s": check_teams,
    "a.b.environment.api.powerplatform.com/powerautomate/automations/direct/workflows/1": check_teams,
    "ntfy.sh/topic": check_ntfy,
    "push.example.org/topic#ntfy": check_ntfy,
    "ntfy.sh/topic?tpl=yes": check_other,
    "hooks.slack.com/triggers/T/1/secret#json": check_other,
    "discord.com.example.org/api/webhooks/1/secret": check_other,
}


def test_each_chat_service_gets_its_own_shape_within_its_limit(order, proxy):
    through = f"http://127.0.0.1:{proxy.server_port}"
    assert deliver([with_contact(order, "webhook", f"http://{a}", http_proxy=through) for a in ADDRESSES]) == ""
    for address, check in ADDRESSES.items():
        url, kind, body = proxy.calls.get_nowait()
        assert url == "http://" + address.partition("#")[0]
        text = check(kind, body)
        assert all(words in text for words in ("job 1 failed: träin", "exit status", "CUDA out of memory")), address


def test_mail_for_a_directorys_user_goes_to_their_address(gpud, order):
    (gpud.folder / "mail").touch()
    (gpud.folder / "mail").chmod(0o666)
    sendmail = gpud.folder / "sendmail"
    sendmail.write_text(f'#!/bin/sh\n(printf "%s\\n" "$3"; grep -E "^(From|To):") >> {gpud.folder}/mail\n')
    sendmail.chmod(0o755)
    host = order["job"]["host"]
    cases = [
        ("alice@ad.example.org", None, "alice@ad.example.org", "alice@ad.example.org"),
        ("alice@ad.example.org", "example.org", "alice@example.org", "alice@example.org"),
        ("AD\\alice.b", "example.org", "alice.b@example.org", "alice.b@example.org"),
        ("AD\\alice.b", None, "alice.b", f"alice.b@{host}"),
        ("AD\\alice b", "example.org", '"alice b"@example.org', '"alice b"@example.org'),
    ]

    def letter(user, domain):
        job = order["job"] | {"user": user, "uid": 64001}
        return with_contact(order, "mail") | {"job": job, "mail_domain": domain, "sendmail": str(sendmail)}

    said = deliver([*(letter(user, domain) for user, domain, _, _ in cases), letter("AD\\root", None)])
    assert (gpud.folder / "mail").read_text() == "".join(f"{to}\nFrom: {own}\nTo: {to}\n" for _, _, to, own in cases)
    assert said.startswith("root is another account's mailbox")


def to_a_private_address(order):
    contact = {"mail": ["private@example.org"], "webhook": None, "environment": {}}
    return order | {"channel": "mail", "payload": msgpack.packb({"contact": contact})}


def test_a_sendmail_that_hangs_is_named_and_the_recipient_is_not(gpud, order):
    sendmail = gpud.folder / "sendmail"
    sendmail.write_text("#!/bin/sh\nexec sleep 600\n")
    sendmail.chmod(0o755)
    impatient = "from gpuctl.runner import courier\ncourier.ANSWER_SECONDS = 0.5" + DELIVER
    said = deliver([to_a_private_address(order) | {"sendmail": str(sendmail)}], impatient)
    assert said == f"{sendmail} did not finish in 1s\n"


def test_an_address_that_the_relay_refuses_is_not_named(order):
    class Refusing:
        async def handle_RCPT(self, server, session, envelope, address, options):
            return f"550 no mailbox {address}"

    port = free_port()
    relay = Controller(Refusing(), hostname="127.0.0.1", port=port)
    relay.start()
    try:
        said = deliver([to_a_private_address(order) | {"smtp": ["127.0.0.1", port]}])
    finally:
        relay.stop()
    assert said == "the relay refused every address, with 550\n"
