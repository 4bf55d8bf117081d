import base64
import concurrent.futures
import contextlib
import json
import random
import re
import socket
import sqlite3
import subprocess
import time
from pathlib import Path

import psutil
import pytest

import rnnlm
from tests.serving import exchange, serving
from tests.support import random_checkpoint, saved

TOKEN = "0123456789abcdef"
ENDLESS = {"maxlength": 0, "ending_tokens": [], "bad_words": ["a", "b", "c"]}
PROBE = {"maxlength": 30, "ending_tokens": [], "seed": 1}


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return saved(random_checkpoint(rate=0.8), tmp_path_factory.mktemp("served") / "model")


@pytest.fixture(scope="module")
def after(name):
    """What a key that has read this text must answer to PROBE."""
    model = rnnlm.load(name)
    return lambda text: model.generate("\n" + text, length=30, temperature=0.8, seed=1)


@pytest.fixture(scope="module")
def server(name):
    with serving(name) as running:
        yield running


def test_curl_as_pytorch_rnn_documents_it(server):
    def curl(path, body):
        command = ["curl", "-sS", "--noproxy", "*", "-X", "POST", "-d", body]
        return json.loads(subprocess.check_output([*command, f"localhost:{server.port}{path}"]))

    assert curl("/put", '{"key":"test", "text":"%s"}' % ("ab" * 999)) == {"result": "ok"}
    reply = curl("/get", '{"key":"test", "bad_words":["B"], "temperature":"0.7", "mispelt": 50}')
    assert list(reply) == ["result", "text"]
    assert not set(reply["text"]) & set("bB\n")


def test_a_key_remembers_what_was_put_and_what_it_wrote(server, after):
    server.ok("/put", key=7, text="ab", append_newline=False)
    server.ok("/put", key="7", text="", append_newline=False)
    server.ok("/put", key="7", text="e\u0301\r\nc", force_commit=True)
    line = server.get(key="7", seed=5, strip_ending_token=False)
    assert line.index("\n") == len(line) - 1
    assert server.get(key="7", **PROBE) == after(f"abé\nc\n{line}") != after("")
    assert server.get(key="new", **PROBE) == after("")


def test_a_bad_word_cannot_span_requests(server):
    server.ok("/put", key="span", text="a", append_newline=False)
    fields = {"key": "span", "maxlength": 1, "ending_tokens": [], "temperature": 9}
    text = "a" + "".join(server.get(bad_words=["ab", "aa"], **fields) for _ in range(150)).lower()
    assert text.count("a") > 5
    assert not re.search("a[ab]", text)


def test_endings_and_limits(server, after):
    text = after("")
    assert server.get(key="e1", seed=1, ending_tokens=[text[9]]) == text[: text.index(text[9])]
    assert len(server.get(key="e2", ending_tokens=[])) == 1024
    soft = {"softlength_max": 5, "softlength_mult": 1000, "temperature": 0}
    assert len(server.get(key="e3", ending_tokens=["aBcé"], **soft)) in range(3, 7)


def test_new_keys_copy_the_default_and_answers_survive_kill_9(name, after, tmp_path):
    with serving(name, "--store", tmp_path / "s.db") as server:
        server.ok("/put", key="old", text="c")
        server.ok("/put", key="_default", text="BB")
        server.ok("/put", key="new", text="a")
        line = server.get(key="new")
        server.process.kill()
    with serving(name, "--store", tmp_path / "s.db") as server:
        assert server.get(key="new", **PROBE) == after(f"BB\na\n{line}\n")
        assert server.get(key="old", **PROBE) == after("c\n")
        assert server.get(key="other", **PROBE) == after("BB\n")
    assert server.process.returncode == 0
    assert (tmp_path / "s.db").stat().st_mode & 0o077 == 0


def begin(server, path, **fields):
    connection = server.connect()
    connection.request("POST", path, json.dumps(fields))
    return connection


def test_one_key_runs_in_order_and_others_do_not_wait(server, after):
    slow = begin(server, "/get", key="busy", **ENDLESS)
    server.ok("/put", key="free", text="a")
    puts = []
    for text in ("ab", "c", "BA"):
        puts.append(begin(server, "/put", key="busy", text=text))
        server.ok("/put", key="free", text="a")  # by then the server has read the one above
    slow.close()  # frees the key, and changes nothing
    assert [connection.getresponse().status for connection in puts] == [200] * 3
    assert server.get(key="busy", **PROBE) == after("ab\nc\nBA\n")


def test_overload_is_a_503_until_clients_leave(server):
    with contextlib.ExitStack() as stack:
        for _ in range(550):
            stack.callback(begin(server, "/get", key="crowd", **ENDLESS).close)
        assert 503 in (server.send("/put", {"text": "a"})[0] for _ in range(200))
    assert 200 in (time.sleep(0.05) or server.send("/put", {"text": "a"})[0] for _ in range(200))
    assert len(server.get(key="crowd", **PROBE)) == 30


BAD = [
    ("/put", b"", 400, "not JSON"),
    ("/put", b"\xff{}", 400, "not JSON"),
    ("/put", b"[" * 5000, 400, "not JSON"),
    ("/put", b"[]", 400, "not a JSON object"),
    ("/put", {}, 400, "text is missing"),
    ("/put", {"text": 5}, 400, "text must be a string"),
    ("/put", {"text": "\ud800"}, 400, "text must be a string"),
    ("/put", {"text": "ab😀"}, 400, "GRINNING FACE"),
    ("/put", {"text": "a", "append_newline": "no"}, 400, "append_newline must be true or false"),
    ("/put", {"text": "a", "key": ["a"]}, 400, "key must be a string"),
    ("/put", {"text": "a", "key": "k" * 1025}, 400, "key is over the limit"),
    ("/get", {"temperature": -1}, 400, "temperature must be 0 or more"),
    ("/get", b'{"temperature": NaN}', 400, "temperature must be"),
    ("/get", b'{"maxlength": 1e999}', 400, "maxlength must be a whole number"),
    ("/get", {"maxlength": -1}, 400, "maxlength must be 0 or more"),
    ("/get", {"maxlength": 10**6}, 400, "maxlength is over the limit"),
    ("/get", {"bad_words": "ab"}, 400, "bad_words must be a list"),
    ("/get", {"bad_words": [""]}, 400, "bad_words must be from 1"),
    ("/get", {"ending_tokens": ["§"]}, 400, "ending_tokens has '§'"),
    ("/get", {"strip_ending_token": []}, 400, "strip_ending_token must be"),
    ("/get", {"top_k": 10**400, "seed": -1}, 400, "seed must be"),
    ("/generate", {"prompt": "z"}, 400, "prompt has 'z'"),
    ("/generate", {"length": 5}, 400, "there is no field"),
    ("/get", {"maxlength": 0.5}, 400, "maxlength must be a whole number"),
    ("/nowhere", {}, 404, "no such path"),
    ("/", {}, 405, "use GET"),
]


def test_bad_requests_name_their_cause_and_change_nothing(server, after):
    for path, body, wanted, cause in [*BAD, ("/put", b" " * (1 << 21), 413, "over the limit")]:
        status, reply = server.send(path, {"key": "x"} | body if type(body) is dict else body)
        assert (status, cause in json.loads(reply)["error"]) == (wanted, True), reply
    assert server.send("/put", iter([b" " * 600_000] * 2))[0] == 413
    with socket.create_connection(("127.0.0.1", server.port)) as raw:
        raw.sendall(b"not http\r\n\r\n")
        assert b" 400 " in raw.recv(99)
    server.ok("/put", key="x", text="a😀b", skip_unknown=True)
    assert server.get(key="x", **PROBE) == after("ab\n")


def test_ten_thousand_mixed_requests_lose_no_state_in_flat_memory(server, after):
    def client(number, transcript, rounds):
        draw, key = random.Random(len(transcript) + number), f"soak{number}"
        with contextlib.closing(server.connect()) as connection:
            for _ in range(rounds):
                if (kind := draw.random()) < 0.3:
                    path, body, wanted, _ = draw.choice(BAD)
                    body = {"key": key} | body if type(body) is dict else body
                    assert exchange(connection, path, body)[0] == wanted
                elif kind < 0.6:
                    text = "".join(draw.choices("abcé ", k=draw.randrange(9)))
                    assert exchange(connection, "/put", {"key": key, "text": text})[0] == 200
                    transcript += text + "\n"
                else:
                    word = "".join(draw.choices("abc", k=4))
                    fields = {"key": key, "strip_ending_token": False, "bad_words": [word]}
                    transcript += json.loads(exchange(connection, "/get", fields)[1])["text"]
        return transcript

    transcripts, memory = [""] * 10, []
    with concurrent.futures.ThreadPoolExecutor(10) as pool:
        for rounds in (300, 700):
            transcripts = list(pool.map(client, range(10), transcripts, [rounds] * 10))
            memory.append(psutil.Process(server.process.pid).memory_info().rss)
    assert memory[1] - memory[0] < 4e6
    for number, transcript in enumerate(transcripts):
        assert server.get(key=f"soak{number}", **PROBE) == after(transcript)


def test_foreign_pages_are_refused(server):
    own = f"127.0.0.1:{server.port}"
    for status, headers in (
        (200, {"Origin": f"http://{own}"}),
        (200, {"Host": "[::1]:1"}),
        (200, {"Host": "LOCALHOST"}),
        (403, {"Origin": "http://example.org"}),
        (403, {"Origin": "http://127.0.0.1:1"}),
        (403, {"Origin": "null"}),
        (403, {"Host": "example.org", "Origin": "http://example.org"}),
        (403, {"Host": "localhost.example.org"}),
        (403, {"Host": "example.org@localhost"}),
        (403, {"Host": "192.0.2.1"}),
    ):
        assert server.send("/put", {"text": "a"}, headers)[0] == status, headers
    listening = [c for c in psutil.Process(server.process.pid).net_connections() if not c.raddr]
    assert [each.laddr.ip for each in listening] == ["127.0.0.1"]


def test_a_token(name, tmp_path):
    flags = "--store", tmp_path / "s.db", "--allow-host", "bot.example.org"
    with serving(name, *flags, env={"RNNLM_TOKEN": TOKEN}) as server:
        basic = base64.b64encode(f"anyone:{TOKEN}".encode()).decode()
        for status, offered in (
            (200, f"Bearer {TOKEN}"), (200, f"Basic {basic}"), (401, ""), (401, TOKEN),
            (401, f"Bearer {TOKEN}0"), (401, "Basic é"),
        ):  # fmt: skip
            headers = {"Authorization": offered, "Host": "bot.example.org"}
            assert server.send("/get", {}, headers)[0] == status
        assert server.send("/", method="GET")[0] == 401


def test_a_failing_store_or_a_stalled_client_loses_nothing(name, after, tmp_path):
    before = """
import resource, signal
from rnnlm.server import app
app.PATIENCE_SECONDS = 0.2
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
"""
    with serving(name, "--store", tmp_path / "s.db", before=before) as server:
        assert server.send("/put", b"{", {"Content-Length": "9"})[0] == 408
        server.ok("/put", text="a")
        process = psutil.Process(server.process.pid)
        process.rlimit(psutil.RLIMIT_FSIZE, (1, psutil.RLIM_INFINITY))
        assert server.send("/put", {"text": "b"})[0] == 503
        process.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY,) * 2)
        assert server.get(**PROBE) == after("a\n")


def test_mistakes_at_the_start(cli, server, name):
    def refusal(*flags, checkpoint=name):
        return cli.refuses("serve", "--checkpoint", checkpoint, *flags)

    assert "needs a token" in refusal("--host", "0.0.0.0")
    assert "needs a token" in refusal("--host", "")
    assert "16 or more" in refusal("--token", "short")
    assert "another server is using it" in refusal()
    assert "Address already in use" in refusal("--store", "s.db", "--port", server.port)
    other = saved(random_checkpoint(seed=1))
    assert "belong to another model" in refusal("--store", "s.db", checkpoint=other)
    with contextlib.closing(sqlite3.connect("theirs.db")) as database:
        database.execute("CREATE TABLE states (key)")
    for path, cause in (("theirs.db", "another program's"), ("model.json", "not a database")):
        content = Path(path).read_bytes()
        assert cause in refusal("--store", path)
        assert Path(path).read_bytes() == content
