"""An OpenAI server of known timing, which streams in the awkward ways that real ones do.

Its first token takes FIRST_S, and each further one GAP_S. A prompt that is a key of SCRIPTS gets
that stream. As a program it takes any preset's flags, and tells them at /launch; its help is the
variable FLAGS.
"""

import json
import os
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FIRST_S, GAP_S = 0.05, 0.01
DONE = b"data: [DONE]\n\n"


def event(**chunk):
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode()


def delta(finish=None, usage=None, **fields):
    return event(choices=[{"delta": fields, "finish_reason": finish}], usage=usage)


def usage(tokens, prompt=7, cached=0):
    details = {"cached_tokens": cached}
    return {"completion_tokens": tokens, "prompt_tokens": prompt, "prompt_tokens_details": details}


def ending(tokens, **counts):
    return [delta("length"), event(choices=[], usage=usage(tokens, **counts)), DONE]


def words(*texts):
    return [part for text in texts for part in (GAP_S, delta(content=text))]


def with_logprobs(token, is_chat):
    likeliest = {token: -0.1, "other": -3.0}
    if is_chat:
        top = [{"token": text, "logprob": value} for text, value in likeliest.items()]
        given = {"content": [{"token": token, "logprob": -0.1, "top_logprobs": top}]}
        return event(choices=[{"delta": {"content": token}, "logprobs": given}])
    given = {"tokens": [token], "token_logprobs": [-0.1], "top_logprobs": [likeliest]}
    return event(choices=[{"text": token, "logprobs": given}])


FOUR = [FIRST_S, *words(*"abcd")]
SPLIT = b": alive\r\n\r\n" + b"".join([*words("é", "日", "c", "d")[1::2], *ending(4)]).replace(
    b"\n", b"\r\n"
)
# A number is a pause, and None drops the connection.
SCRIPTS = {
    "role first": [delta(role="assistant", content=""), *FOUR, *ending(4)],
    "two in a chunk": [FIRST_S, *words("ab", "cd"), *ending(4)],
    "all at once": [FIRST_S, *words("abcd"), *ending(4)],
    "blank tokens": [FIRST_S, *words("a", "b", "", ""), *ending(4)],
    "late usage": [*FOUR, FIRST_S, *ending(4)],
    "usage beside text": [
        FIRST_S,
        *(event(choices=[{"text": t}], usage=usage(n)) for n, t in enumerate("abcd", 1)),
        DONE,
    ],
    "reasoning": [
        FIRST_S,
        *[delta(reasoning="x", reasoning_content="x")] * 2,
        FIRST_S,
        *words("c", "d"),
        *ending(4),
    ],
    "tool call": [
        FIRST_S,
        *[delta(tool_calls=[{"function": {"arguments": t}}]) for t in "abcd"],
        *ending(4),
    ],
    "byte by byte": [FIRST_S, *(part for byte in SPLIT for part in (bytes([byte]), 0.0001))],
    "one token": [FIRST_S, *words("a"), *ending(1)],
    "no text": [FIRST_S, *ending(4)],
    "stops early": [FIRST_S, *words("a", "b"), *ending(2)],
    "no usage": [*FOUR, delta("length"), DONE],
    "error midway": [*FOUR, event(error={"message": "out of memory"}), DONE],
    "cut off": [*FOUR, None],
    "ends unfinished": FOUR,
    "not json": [*FOUR, b"data: {oops\n\n", DONE],
}


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def reply(self, status, document):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        launch = {
            "arguments": sys.argv[1:],
            "environment": dict(os.environ),
            "served": len(self.server.requests),
        }
        self.reply(200, launch if self.path == "/launch" else {"data": [{"id": "served"}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt, server = request.get("prompt") or request["messages"][0]["content"], self.server
        server.requests.append(
            request | {"text": prompt, "authorization": self.headers["Authorization"]}
        )
        if len(server.requests) <= server.too_early or request["model"] != "served":
            return self.reply(404, {"error": {"message": "no such model"}})
        if prompt == "too long" or len(prompt.split()) > 4096:
            return self.reply(400, {"error": {"message": "it exceeds the context"}})
        if request.get("logprobs") and server.logprobs == "refused":
            return self.reply(400, {"error": {"message": "logprobs is not supported"}})
        count = request["max_tokens"] if request.get("ignore_eos") else 1
        answer = "wrong" if "q4" in sys.argv else prompt.split()[-1]
        usual = [FIRST_S, *words(*[answer] * count), *ending(count, prompt=len(prompt.split()))]
        if request.get("logprobs") and server.logprobs == "given":
            usual[2] = with_logprobs(answer, "messages" in request)
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        with server.slots, suppress(OSError):
            for part in [*SCRIPTS.get(prompt, usual), b""]:
                if part is None:
                    self.close_connection = True
                    break
                if isinstance(part, float):
                    time.sleep(part)
                else:
                    self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part))


class Server(ThreadingHTTPServer):
    request_queue_size = 512
    logprobs = "given"  # or ignored, or refused

    def __init__(self, port=0, slots=64, too_early=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.requests, self.slots, self.too_early = [], threading.Semaphore(slots), too_early


@contextmanager
def serving(context=None):
    with Server() as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


if __name__ == "__main__":
    flags = dict(zip(sys.argv, sys.argv[1:], strict=False))
    published = [word.split(":")[1] for word in sys.argv if word.startswith("--publish=")]
    port = flags.get("--port") or flags.get("--http-port") or next(iter(published), None)
    if any(word.startswith("--help") for word in sys.argv):
        print(os.environ.get("FLAGS", ""))
        sys.exit()
    if "dynamo.vllm" in sys.argv:
        time.sleep(3600)
    if "crash" in sys.argv:
        sys.exit("error: CUDA out of memory")
    if port:
        Server(int(port), int(flags.get("--slots", 1)), too_early=1).serve_forever()
    print("version: 1.2")
