#!/bin/bash
# What one would write by hand: llama.cpp and a model behind Caddy, verified, started and tested.
# Runs as root. ENGINE, CADDY and MODEL each hold a URL and a SHA-256; KEY is the API key.
set -euo pipefail

fetch() { # FILE "URL SHA256"
    curl -fsSL -o "$1" "${2% *}"
    [[ $(openssl sha256 -r "$1") == "${2#* } "* ]] # several times faster than Debian's sha256sum
}

service() { # NAME COMMAND
    cat >"/etc/systemd/system/$1.service" <<UNIT
[Service]
User=llm
ExecStart=$2
Restart=always
NoNewPrivileges=yes
ProtectSystem=strict
ReadWritePaths=/opt/llm/home
[Install]
WantedBy=multi-user.target
UNIT
    systemctl enable -q --now "$1"
}

mkdir -p /opt/llm/engine
cd /opt/llm
useradd --system --create-home --home-dir /opt/llm/home --shell /usr/sbin/nologin llm

fetch engine.tar.gz "$ENGINE"
tar -xzf engine.tar.gz -C engine --strip-components 1
fetch caddy.tar.gz "$CADDY"
tar -xzf caddy.tar.gz
rm engine.tar.gz caddy.tar.gz
fetch model.gguf "$MODEL"
sync -f .

install -m 640 -g llm /dev/stdin Caddyfile <<CADDY
{
    admin off
}
http://127.0.0.1:8000 {
    bind 127.0.0.1
    @stranger not header Authorization "Bearer $KEY"
    respond @stranger 401
    reverse_proxy 127.0.0.1:8001
}
CADDY
service llm-proxy "/opt/llm/caddy run --config /opt/llm/Caddyfile"
service llm-engine "/opt/llm/engine/llama-server --offline --no-webui --ctx-size 512 -t 1 \
--n-gpu-layers 0 --model /opt/llm/model.gguf --alias smol --host 127.0.0.1 --port 8001"

ask() { curl -fs -H "Authorization: Bearer $KEY" "127.0.0.1:8000$1" "${@:2}"; }
until ask /health >/dev/null; do
    ((SECONDS < 600))
    sleep 0.1
done
[[ $(curl -s -o /dev/null -w '%{http_code}' 127.0.0.1:8000/v1/models) == 401 ]]
[[ $(ask /v1/models) == *smol* ]]
[[ $(ask /v1/chat/completions --json '{"model": "smol", "max_tokens": 24, "stream": true, "temperature": 0,
    "messages": [{"role": "user", "content": "Name three rivers and say where each one flows."}]}') == *DONE* ]]
