#!/bin/sh
# Writes a release's stores into this folder, as VERSION-KIND.tar.xz. Run it as root, in a checkout of that release:
#
#     sh PATH/TO/make.sh
#
# Namespaces give the stores the host name node1 and paths under /mnt. The GPUs are the stand-in's.
set -eu
if [ -z "${WORK:-}" ]; then
    WORK=$(mktemp -d) TO=$(realpath "$(dirname "$0")") PYTHONPATH=$PWD exec unshare --uts --mount sh "$0"
fi
hostname node1
mount --bind "$WORK" /mnt
mkdir /mnt/lib
cc -shared -fPIC -pthread "$(find tests -name amdhip64.c)" -o /mnt/lib/libamdhip64.so
cd /mnt
export ROCM_PATH=/mnt STANDIN_DEVICES=2
profile="python -m gguf_profile"

$profile synth model.gguf --size 4MiB
$profile run model.gguf --devices 2 --verify -o run.zarr
$profile tune model.gguf --devices 1 --budget 7s -o tuning.zarr
STANDIN_FAULTS="fail hipMemcpyWithStream 0 27 719" $profile run model.gguf --devices 2 -o unfinished.zarr || true
python - <<'END'
import gguf_profile

try:
    from tests.support import traces
except ImportError:
    from tests import traces

script = traces.Script()
script.select(0)
for tensor in gguf_profile.read_model("model.gguf").tensors:
    script.upload(script.malloc(tensor.bytes), tensor.bytes, source=traces.HOST + tensor.offset)
script.launch(3)
with open("load.log", "w") as log:
    log.write(traces.amd_log(script.calls))
END
$profile import load.log --model model.gguf -o import.zarr

version=$(python -c 'import gguf_profile; print(gguf_profile.__version__)')
for kind in run tuning unfinished import; do
    tar --sort=name --numeric-owner --mtime=@0 -cJf "$TO/$version-$kind.tar.xz" $kind.zarr
done
rm -r /mnt/*
