#!/bin/sh
# Usage: record_tune_deploy.sh opt-125m|sdxl-vae RESULTS.jsonl
set -e
serve="$(dirname "$0")/serve.py"

echo "1. Record: the program runs stock, and its calls are written down."
python -m amdtune run --persist "$2" --on-miss record "$serve" "$1"

echo "2. Tune: this needs the file and a GPU, but not the model."
python -m amdtune tune "$2"
python -m amdtune show "$2"

echo "3. Deploy: nothing is timed, and a call with no result would be an error."
python -m amdtune run --persist "$2" --on-miss error "$serve" "$1"
