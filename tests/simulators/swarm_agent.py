#!/usr/bin/python3
"""A small agent. It registers with the first control plane that answers, over mutual TLS."""

import json
import os
import ssl
import sys
import time
import urllib.request

with open(sys.argv[2]) as file:
    settings = json.load(file)
if sys.argv[1] == "check":
    print("the settings are", "whole" if settings["planes"] else "without a control plane")
    sys.exit(not settings["planes"])

print("starting with the token", os.environ["JOIN_TOKEN"], flush=True)
if settings["vars"].get("FAULT") == "crash":
    sys.exit("no GPU to offer")
context = ssl.create_default_context(cafile=os.environ["GPUNODE_CA"])
context.load_cert_chain(os.environ["GPUNODE_CERTIFICATE"], os.environ["GPUNODE_KEY"])
for plane in settings["planes"]:
    with open("agent.log", "a") as log:
        try:
            urllib.request.urlopen(f"{plane}/join", json.dumps(settings).encode(), context=context)
        except OSError as error:
            print(plane, "refuses:", error, file=log)
        else:
            print("registered with", plane, file=log)
            break
time.sleep(1e6)
