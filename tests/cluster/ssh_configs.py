"""Logs in with many a ~/.ssh/config, and prints as JSON how pq got in with each.

It runs as the lab's user, in a ~/.ssh that `test_ssh_sites.py` has filled.
"""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

from autoalloc.backends.base import BackendError
from autoalloc.backends.ssh.login import log_in

KEY = "IdentityFile ~/.ssh/lab_key\n"
HOST = "Host t\nHostName cn4\n"
PLAIN = HOST + KEY
HOPS = f"Host j\nHostName cn3\n{KEY}Host k\nHostName cn2\n{KEY}"
SIGNED = HOST + "Port 2206\n"
ONLY = "IdentitiesOnly yes\n"
KNOWN = "UserKnownHostsFile ~/.ssh/"
FOR_PEOPLE = (
    "RequestTTY force\nLocalForward 20001 localhost:22\nRemoteForward 22 localhost:22\n"
    "ExitOnForwardFailure yes\nRemoteCommand tmux attach\nStdinNull yes\nEscapeChar a\n"
    "ForkAfterAuthentication yes\nPermitLocalCommand yes\nLocalCommand touch ~/.ssh/local\n"
    "SessionType none\nControlMaster auto\nControlPath ~/.ssh/own\nControlPersist yes\n"
)
CARELESS = "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n"

BY_ASYNCSSH = {
    "comments": "Host x # the lab's\nHost t\nHostName cn4 # far\nPort=22 # usual\n" + KEY,
    "Include": "Include conf.d/*\n",
    "Match !exec": 'Match originalhost t !exec "test %h = x"\nHostName cn4\n' + KEY,
    "Match final": HOST + "Match final host cn4 user user\n" + KEY,
    "unknown options": "IgnoreUnknown UseKeychain\nUseKeychain yes\n" + PLAIN,
    "tokens": "Host t\nHostName cn4\nIdentityFile %d/.ssh/%r@%h\n",
    "a variable": HOST + "IdentityFile ${HOME}/.ssh/lab_key\n",
    "a space": HOST + 'IdentityFile "~/.ssh/a key"\n',
    "algorithms": PLAIN + "Ciphers ^aes256-ctr\nMACs -*sha1*\nCompression yes\n",
    "IPv6": "Host t\nHostName fd00:77::5\nAddressFamily inet6\n" + KEY,
    "two jumps": PLAIN + "ProxyJump user@j:22,ssh://k\n" + HOPS,
    "a jump's jump": PLAIN + "ProxyJump j\nHost j\nProxyJump k\n" + HOPS,
    "tokens in a jump": PLAIN + "ProxyJump %r@%n-gate\nHost t-gate\nHostName cn3\n" + KEY,
    "ProxyCommand": PLAIN + "ProxyCommand ~/.ssh/hop %h %p\n" + HOPS,
    "a certificate": SIGNED + "IdentityFile ~/.ssh/signed\n",
    "CertificateFile": SIGNED + "IdentityFile ~/.ssh/bare\nCertificateFile ~/.ssh/%u.cert\n",
    "HostKeyAlias": PLAIN + f"HostKeyAlias cluster\n{KNOWN}aliased\n",
    "hashed known_hosts": PLAIN + f"{KNOWN}missing ~/.ssh/hashed\n",
    "damaged known_hosts": PLAIN + f"{KNOWN}damaged\n",
    "@cert-authority": SIGNED + f"{KEY}{KNOWN}authority\n",
    "the agent": HOST + "IdentityAgent SSH_AUTH_SOCK\n",
    "an agent's variable": HOST + "IdentityAgent $SSH_AUTH_SOCK\n",
    "no agent": PLAIN + "IdentityAgent none\n",
    "a held key alone": HOST + "IdentityFile ~/.ssh/locked\n" + ONLY,
    "a held certificate alone": SIGNED + "IdentityFile ~/.ssh/locked-signed\n" + ONLY,
    "settings for people": PLAIN + FOR_PEOPLE,
}
BY_SSH = {
    "accept-new": PLAIN + f"StrictHostKeyChecking accept-new\n{KNOWN}new\n",
    "no host key checks": PLAIN + CARELESS,
    "none on jump hosts": PLAIN + "ProxyJump j,k\nHost j k\n" + CARELESS + FOR_PEOPLE + HOPS,
    "tokens in a jump, by ssh": PLAIN + CARELESS + "ProxyJump %r@j\n" + HOPS,
    "a fork": PLAIN + CARELESS + "ForkAfterAuthentication yes\n",
    "KnownHostsCommand": PLAIN + f"KnownHostsCommand /bin/cat %d/.ssh/hashed\n{KNOWN}missing\n",
    "a space in known_hosts": PLAIN + 'UserKnownHostsFile "~/.ssh/known hosts"\n',
    "settings for people, by ssh": PLAIN + CARELESS + FOR_PEOPLE,
}
REFUSED = {
    "an unknown host": PLAIN + f"{KNOWN}missing\n",
    "another known host's key": PLAIN + f"{KNOWN}moved\n",
    "a revoked host": PLAIN + "RevokedHostKeys ~/.ssh/host.pub\n",
    "a locked key": HOST + "IdentityFile ~/.ssh/locked\nIdentityAgent none\nBatchMode no\n",
}


def fill(host_key):
    key = Path("lab_key").read_text()
    Path("conf.d").mkdir()
    for name, text in {
        "user@cn4": key,
        "a key": key,
        "bare": Path("signed").read_text(),
        "user.cert": Path("signed-cert.pub").read_text(),
        "conf.d/t": PLAIN,
        "hop": '#!/bin/sh\nexec ssh -W "$1:$2" j\n',
        "ask": "#!/bin/sh\necho asked >>~/.ssh/asked; echo secret\n",
        "host.pub": host_key,
        "aliased": f"cluster {host_key}",
        "hashed": f"cn4 {host_key}",
        "known hosts": f"cn4 {host_key}",
        "moved": f"cn4 {Path('signed.pub').read_text()}10.77.0.5,fd00:77::5 {host_key}",
        "damaged": f"cut-short\n|1|bad {host_key}cn4 {host_key}",
        "authority": f"@cert-authority * {Path('authority.pub').read_text()}",
    }.items():
        Path(name).write_text(text)
        Path(name).chmod(0o700)
    subprocess.run(["ssh-keygen", "-Hf", "hashed"], check=True, capture_output=True)


async def way_in():
    try:
        link = await log_in("t")
    except BackendError as error:
        return f"{type(error).__name__}: {error}"
    try:
        assert (await link.run("uname -n")).stdout == "cn4\n"
        return type(link.transport).__name__
    finally:
        link.close()
        await asyncio.sleep(0.05)


def main(host_key):
    os.chdir(Path.home() / ".ssh")
    fill(host_key)
    os.environ |= {"SSH_ASKPASS": str(Path("ask").resolve()), "SSH_ASKPASS_REQUIRE": "force"}
    subprocess.run(["ssh-add", "-q", "locked", "locked-signed"], check=True)
    Path("asked").unlink()
    found = {}
    for name, text in (BY_ASYNCSSH | BY_SSH | REFUSED).items():
        Path("config").write_text(text)
        found[name] = asyncio.run(way_in())
    Path("config").write_text(BY_ASYNCSSH["damaged known_hosts"])
    os.environ["PATH"] = "/nowhere"
    found["no ssh program"] = asyncio.run(way_in())
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
