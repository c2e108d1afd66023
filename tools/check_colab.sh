#!/usr/bin/env bash
# Install Lesion on top of Colab's versions, check that this replaces only chardet, and run the quick tests there.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${LESION_COLAB_VENV:-.venv-colab}
bin=$venv/bin

test -x $bin/python || "${PYTHON:-python3}" -m venv $venv
$bin/python -m pip install --quiet -r tools/colab-versions.txt
before=$($bin/python -m pip freeze --exclude-editable | sort)
$bin/python -m pip install --quiet -e .
if replaced=$(comm -23 <(echo "$before") <($bin/python -m pip freeze | sort) | grep -v '^chardet=='); then
    echo "Installing Lesion replaced: $replaced" >&2
    exit 1
fi
$bin/python -m pip install --quiet -c tools/colab-versions.txt beartype hypothesis nbclient playwright pytest pytest-xdist tiktoken
# Colab's PEFT refuses to make any adapter beside Colab's torchao, which Lesion does not use.
$bin/python -m pip uninstall --quiet --yes torchao
$bin/pytest -m "not real and not slow" "$@"
