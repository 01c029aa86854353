"""The command that serves one SSH connection beside a task, on its standard input and output.

- It listens on nothing. Only who may `exec` in the task can reach it, so sshd asks for no key or
  password, and can do nothing that they could not.
- sshd sees one account, through nss_wrapper: the name that the client logs in with, and the task's
  uid. So it does not matter whether the real one is listed, locked or has a shell.
- sshd starts a login with a new environment. The command that it is forced to run puts the task's
  variables, umask and folder back, and then runs what the client asked for.
- The host key, the variables and the rest are files that have no name, since the connection may end
  by SIGKILL. The shell that waits for sshd holds them open, and only its user can read them.
- A hang-up kills an `exec` command with its children and its session. So sshd leaves both, and ends
  with its input as it would on a host: it tidies up, and what `nohup` started goes on.
- VS Code pipes a script to a shell with no terminal. It uses any running server whose command line
  has the text `$HOME/.vscode-server`, even another job's, with other GPUs. So such a shell gets a
  spelling of HOME that is the task's own: its keeper's pid in binary, as `/` and `/.`. Unlike a
  link, that needs no file and stays true after the job. A container sees only its own servers, and
  there the pid is 0.
"""

import shlex
from pathlib import Path

from nodeagent.exec.sshd.programs import HELPERS, SYSTEM_PATH

_SFTP = "nodeagent-sftp"
_CONFIG = f"""\
HostKey /proc/$$/fd/3
ForceCommand . /proc/$$/fd/7
Subsystem sftp {_SFTP}
PermitEmptyPasswords yes
PermitRootLogin yes
PubkeyAuthentication no
PermitUserRC no
MaxSessions 100
LogLevel FATAL
"""

# The task's variables are saved before any is assigned, since the task may have one of that name.
# bash would refuse to set those that are read-only, and would read ~/.bashrc before a command if it
# saw SSH_CLIENT. As root, sshd needs an empty folder, whose path it names. It kills its parent,
# since `&` would have every login ignore Ctrl-C. `cat` lasts as long as sshd does.
_SERVE = """\
set +eux
[ "$BASH_VERSION" ] && export -n SHELLOPTS BASHOPTS UID EUID PPID
unset SSH_CLIENT SSH_CONNECTION SSH_ORIGINAL_COMMAND SSH_TTY OLDPWD
set -- "$(export -p; echo "umask $(umask)")"
PATH={system_path}:$PATH login={login}
unset LD_PRELOAD
fail() {{ echo "sshd cannot start beside the task: $*" >&2; exit 1; }}
umask 077
uid=$(id -u) gid=$(id -g)
shell=${{SHELL:-$({{ getent passwd $uid || cat /etc/passwd; }} 2>/dev/null |
  while IFS=: read -r _ _ id _ _ _ it; do [ "$id" = $uid ] && echo "$it" && break; done)}}
case $shell in */sh | *\\'*) shell= ;; *sh) ;; *) shell= ;; esac
[ -x "$shell" ] || shell=$(command -v bash) || shell=/bin/sh
spelling= it=$PPID
while [ $it != 0 ]; do
  [ $((it % 2)) = 0 ] && spelling=$spelling/ || spelling=$spelling/.
  it=$((it / 2))
done
dir=$(mktemp -dp /dev/shm 2>/dev/null || mktemp -dp /tmp) || fail it cannot write in /tmp.
trap 'rm -rf $dir' EXIT
exec 4>$dir/passwd 5>$dir/group 6>$dir/config 7>$dir/enter 8>&1
run="env -i {preload} NSS_WRAPPER_PASSWD=/proc/$$/fd/4 NSS_WRAPPER_GROUP=/proc/$$/fd/5"
run="$run OPENSSL_CONF=/dev/null"
printf '%s\\n' "$login::$uid:$gid::/:/bin/sh" "sshd:x:65534:65534::/:/bin/false" >&4 &&
for it in $(id -G); do printf '%s\\n' "$it:x:$it:$login"; done >&5 &&
$run {keygen} -q -t ed25519 -N '' -f $dir/key </dev/null >&2 &&
exec 3<$dir/key && rm -r $dir && trap - EXIT &&
cat >&6 <<END && cat >&7 <<END || fail it cannot write in $dir.
{config}END
set -- "\\$SSH_ORIGINAL_COMMAND" "\\$TERM" "\\$SSH_AUTH_SOCK"
unset HOME LOGNAME MAIL USER SSH_CLIENT SSH_ORIGINAL_COMMAND
$1
cd -P /proc/$$/cwd || exit
unset OLDPWD
[ "\\$2" ] && export TERM="\\$2"
[ "\\$3" ] && export SSH_AUTH_SOCK="\\$3"
export SHELL='$shell'
[ "\\$1" = {sftp} ] && PATH={system_path} exec $run {sftp_server}
case \\$1 in "" | sh | bash) [ -t 0 ] || HOME=\\${{HOME:+\\$HOME$spelling}} ;; esac
[ "\\$1" ] && exec "\\$SHELL" -c "\\$1"
exec "\\$SHELL"
END
[ $uid = 0 ] && it=$($run {sshd} -t -f /proc/$$/fd/6 2>&1 </dev/null)
case $it in "Missing privilege separation directory: /"*)
  it=${{it##* }}; (umask 022; mkdir -p "${{it%[[:space:]]}}")
esac
orphan() {{ /bin/sh -c 'kill -PIPE $PPID; exec "$@"' sh $(command -v setsid) "$@"; :; }}
orphan $run {sshd} -i -e -f /proc/$$/fd/6 2>&1 >&8 | cat >&2
"""


def sshd_command(programs: dict[str, Path], preload: Path | None, login: str) -> tuple[str, ...]:
    """`programs` has their paths beside the task. Those that were lent need no `preload`."""
    helpers = (f'{key} "{programs[name]}"\n' for name, key in HELPERS.items() if name in programs)
    script = _SERVE.format(
        system_path=SYSTEM_PATH,
        login=shlex.quote(login),
        preload=f"LD_PRELOAD={preload}" if preload else "",
        config=_CONFIG + "".join(helpers),
        sftp=_SFTP,
        sshd=shlex.quote(str(programs["sshd"])),
        keygen=shlex.quote(str(programs["ssh-keygen"])),
        sftp_server=shlex.quote(str(programs["sftp-server"])),
    )
    return ("/bin/sh", "-c", script, "nodeagent-sshd")
