"""Whether any parser takes more than linear time: its worst pieces, repeated to one size and to 8 times that."""

import contextlib
import sys
import time

from measuring import figure, finish

from tests.support.parsers import PARSERS

SIZE, TIMES = 50_000, 8
TOO_QUICK_TO_TELL = 0.005  # seconds


def seconds(parser, text):
    began = time.process_time()
    with contextlib.suppress(*parser.errors):
        parser.parse(text)
    return max(time.process_time() - began, TOO_QUICK_TO_TELL)


for name in sys.argv[1:] or PARSERS:
    parser, growth = PARSERS[name], {}
    for piece in (*parser.pieces, parser.sample):
        for lead in ("", parser.sample):
            small, large = (
                min(seconds(parser, lead + piece * (size // len(piece))) for _ in range(2))
                for size in (SIZE, SIZE * TIMES)
            )
            growth[piece[:20], round(large, 2)] = large / small / TIMES
    piece, large = max(growth, key=growth.get)
    figure(f"{name}: time per byte, large over small", growth[piece, large], 2, f"{piece!r}, {large} s")
finish()
