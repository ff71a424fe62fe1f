"""Has the fork server run a program, passes signals on to it, and ends as it ends.

SIGKILL and SIGSTOP cannot be passed on. To send those, set PID_FILE and read the program's id from that file.
"""

import marshal
import os
import signal
import socket
import sys

_PASSED_ON = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGWINCH

address, *arguments = sys.argv[1:]
server = socket.socket(socket.AF_UNIX)
server.connect(address)
socket.send_fds(server, [b"\0"], [0, 1, 2])
server.sendall(marshal.dumps((arguments, os.path.realpath("."), dict(os.environ))))
replies = server.makefile()
pid = int(replies.readline())
for number in _PASSED_ON:
    signal.signal(number, lambda number, _: os.kill(pid, number))
status = int(replies.readline())
if status < 0:
    if -status in _PASSED_ON:
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
sys.exit(status)
