#!/usr/bin/env bash
# From raw text to a chatbot. If a run stops, the same command carries on from where it was.
#
#   ./run.sh                  the demo: every stage on a CPU, with no download but packages
#   ./run.sh laptop           ClimbMix at depth 6: hours on a CPU
#   ./run.sh gpu              ClimbMix at depth 12, for one GPU
#   ./run.sh speedrun         nanochat's depth-24 GPT-2 run, for a TPU v6e-8 or 8 H100s
#   ./run.sh own TEXT CHATS   a file or folder of your text, and one of your conversations
#   ./run.sh tune CHATS       teach your conversations to a pretrained chat model; FROM=NAME_OR_DIR chooses another
#   ./run.sh import NAME_OR_DIR --out DIR   make a checkpoint of a Llama from Hugging Face, or of a nanochat model
#   ./run.sh prepare PRESET   only download and tokenize, which needs no accelerator
#   ./run.sh trial PRESET     take a few steps of every stage at full size, and print the whole run's hours
#   ./run.sh check [FLAGS]    check that the devices compute rightly, and find their fastest settings
#   ./run.sh compare FLAGS    train with and without a change, over several seeds, and say whether it helped
#   ./run.sh export FLAGS     write a model for nanochat, transformers, or llama.cpp and Ollama
#   ./run.sh convert FILE --out OUT.jsonl   write a data file in the plain form, to show what is made of it
#   ./run.sh setup            only make .venv
#   ./run.sh test             lint, types and tests; also test-interop, and test-tpu and test-gpu for absent chips
# Once installed, this is `jaxchat`, which also runs tok, pretrain, midtrain, sft, rl, core_eval or chat alone.
#
#   RUN_DIR          where to write, in place of runs/PRESET
#   REDO=STAGE       from tok, pretrain, midtrain, sft or rl on, replace work whose flags, data, parent or code differ
#   FRESH=1          the same for every stage, with the preset as it is today
#   SKIP_CHECK=1     start without checking the kernels, or that the disk will hold the whole run
#   JAXCHAT_PYTHON   a Python that has the packages already, in place of .venv
#   JAXCHAT_VENV     a new folder for the packages, in place of .venv
# A run remembers these, and TEXT and CHATS, until you give others:
#   PORTABLE=1       train a plainer model, which llama.cpp, Ollama and stock transformers can run
#   TOK_FLAGS, PRETRAIN_FLAGS, MID_FLAGS, SFT_FLAGS, RL_FLAGS, EVAL_FLAGS   added to that stage, and they win
set -euo pipefail
HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
VENV=${JAXCHAT_VENV:-$HERE/.venv}
PYTHON=${JAXCHAT_PYTHON:-$VENV/bin/python}
HOST_ID=${JAXCHAT_HOST_ID:-${SLURM_PROCID:-${TPU_WORKER_ID:-0}}}
TRIAL=""
# Without bytecode, each stage would spend seconds on compiling JAX's source. So it is kept, apart from any source.
if [ -n "${PYTHONDONTWRITEBYTECODE:-}" ]; then
    export PYTHONPYCACHEPREFIX=${PYTHONPYCACHEPREFIX:-${XDG_CACHE_HOME:-${HOME:-$HERE}/.cache}/jaxchat/bytecode}
    unset PYTHONDONTWRITEBYTECODE
fi

fail() { echo "error: $*" >&2; exit 1; }
note() { echo "note: $*" >&2; }
title() { printf '\n== %s\n' "$*" >&2; }
absolute() { if [[ $1 == /* ]]; then echo "$1"; else echo "$PWD/$1"; fi; }

# ---- Set-up

make_venv() {
    local python
    [ -e "$VENV/pyvenv.cfg" ] || [ -z "$(ls -A "$VENV" 2>/dev/null)" ] || fail "$VENV is no venv, and making one would empty it"
    for python in python3 python3.12 python3.11 python3.13 python3.14; do
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
        python=""
    done
    if command -v uv >/dev/null; then
        uv venv -q --clear --python "${python:-3.12}" "$VENV"
    else
        [ -n "$python" ] || fail "jaxchat needs Python 3.11 or later. 'pip install uv' and run this again: uv fetches one."
        "$python" -m venv --clear "$VENV" || fail "$python cannot make a venv; install its venv package, or uv"
    fi
}

# Install once for each distinct request: NAME, then the installer's arguments.
install() {
    local stamp=$VENV/.installed-$1 wanted word
    shift
    wanted=$(for word in "$@"; do if [ -f "$word" ]; then cat "$word"; else echo "$word"; fi; done | cksum)
    [[ -z ${JAXCHAT_PYTHON:-} && $(cat "$stamp" 2>/dev/null) != "$wanted" ]] || return 0
    [[ $stamp == *-large ]] || title "Installing packages into $VENV"
    if command -v uv >/dev/null; then
        uv pip install -q --python "$PYTHON" "$@"
    else
        "$PYTHON" -m pip install -q --no-compile --no-warn-conflicts "$@"
    fi
    echo "$wanted" >"$stamp"
}

jax_version() { sed -n 's/^jax==//p' "$HERE/requirements.txt"; }

# CUDA 13 needs driver 580 and cards of compute capability 7.5. A venv keeps the CUDA that it has, since two would clash.
cuda_extra() {
    for name in cuda12 cuda13; do
        if ls "$VENV"/lib/*/site-packages/jax_${name}_plugin &>/dev/null; then echo $name; return; fi
    done
    { nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null || true; } |
        LC_ALL=C awk -F, '$1 + 0 < 580 || $2 + 0 < 7.5 { old = 1 } END { print (old || !NR) ? "cuda12" : "cuda13" }'
}

setup() {
    [ -z "${JAXCHAT_PYTHON:-}" ] || return 0
    [[ -e $VENV/.installed-core && -x $PYTHON ]] || make_venv
    [ -e "$VENV/bin/pip3" ] || command -v uv >/dev/null || "$PYTHON" -m ensurepip >/dev/null
    # pip unpacks on one core, so another takes the two largest packages. A pipeline runs both, and waits for both.
    local pins large='^(jaxlib|pyarrow)='
    pins=$(sed 's/ *#.*//' "$HERE/requirements.txt" | tr -d '\r')
    # shellcheck disable=SC2046
    install large --no-deps $(grep -E "$large" <<<"$pins") >&2 | install core --no-deps $(grep -Ev "$large" <<<"$pins")
    [ "${JAX_PLATFORMS:-}" != cpu ] || return 0
    if [[ $(nvidia-smi -L 2>/dev/null) == *GPU* ]]; then
        install cuda "jax[$(cuda_extra)]==$(jax_version)"
    elif [ -e /dev/accel0 ] || { [ -e /dev/vfio/0 ] && grep -qs 0x1ae0 /sys/bus/pci/devices/*/vendor; }; then
        install tpu "jax[tpu]==$(jax_version)" # 0x1ae0 is Google's PCI vendor number
    fi
}

setup_formats() {
    setup
    install export safetensors==0.8.0 tokenizers==0.23.3 gguf==0.19.0 jinja2==3.1.6
}

# ---- Presets. Each sets the flags of the five stages, what RL replays, and the evaluations between them.

PARTS="TOK PRETRAIN MID SFT RL KEEP BASE_EVAL MID_EVAL CHAT_EVAL"
for name in $PARTS; do declare "$name="; done

preset_demo() {
    export JAX_PLATFORMS=${JAX_PLATFORMS:-cpu}
    TOK="--data demo --vocab-size 1024"
    PRETRAIN="--depth 2 --head-dim 32 --max-seq-len 128 --total-batch-size 2048 --num-iterations 240 --warmup-steps 10"
    # The sizing rules were fitted near depth 12. A model this small learns faster at higher rates.
    PRETRAIN+=" --matrix-lr 0.16 --embedding-lr 0.6 --unembedding-lr 0.016 --weight-decay 0.03"
    PRETRAIN+=" --eval-every 80 --eval-tokens 8192"
    # Each stage has a lesson of its own. Midtraining teaches the calculator and spelling.
    MID="--data arithmetic:13000 stories:1200 spelling:4500 counting:1200 long-stories:120"
    MID+=" --init-lr-frac 1.2 --eval-every 120 --eval-tokens 4096"
    # SFT teaches who it is, and to take turns. New words need a high rate on the head.
    SFT="--data identity:1500 small-talk:100 arithmetic:1000 stories:300 long-stories:20 spelling:500 counting:1100"
    SFT+=" --examples-per-step 16 --init-lr-frac 1.5 --unembedding-lr 0.03 --eval-every 80 --eval-tokens 4096"
    # RL teaches long stories, of which the model has seen just enough to get some right.
    RL="--data long-stories:1000 stories:400 --val-data long-stories:test --init-lr-frac 2 --num-iterations 80"
    RL+=" --num-samples 4 --max-new-tokens 32 --eval-every 20 --eval-examples 32 --eval-samples 4"
    # Long stories tempt it to take two steps whatever the question, so short ones are replayed most.
    KEEP="--keep taught arithmetic:400 stories:800 spelling:250 counting:700 identity:300 --keep-rows 32"
    CHAT_EVAL="--tasks arithmetic stories long-stories spelling counting identity --max-new-tokens 48"
    MID_EVAL=$CHAT_EVAL
}

preset_laptop() {
    TOK="--data climbmix:1 --vocab-size 8192"
    PRETRAIN="--depth 6 --head-dim 64 --max-seq-len 512 --window-pattern L --total-batch-size 16384"
    PRETRAIN+=" --num-iterations 1500 --eval-every 100 --eval-tokens 65536 --sample-every 100"
    MID="--data smoltalk:10000 mmlu:3000 gsm8k arithmetic:15000 stories:3000 long-stories:200"
    MID+=" spelling:8000 counting:3000 identity:1500 --eval-tokens 65536"
    SFT="--data smoltalk:1000 arc-easy:300 gsm8k:300 arithmetic:300 spelling:100 identity:100 --eval-tokens 65536"
    RL="--data long-stories stories --num-iterations 30 --num-samples 8 --max-new-tokens 48 --eval-examples 100"
    KEEP="--keep taught smoltalk:1000 arc-easy:300 arithmetic:300 spelling:100 identity:100"
    BASE_EVAL="--tasks core bpb --max-per-task 50 --eval-tokens 65536"
    CHAT_EVAL="--tasks chat arithmetic long-stories --max-per-task 50 --max-new-tokens 256"
}

preset_speedrun() {
    TOK="--data climbmix:170 --no-keep-marks" # words are cut as nanochat cuts them
    PRETRAIN="--depth 24 --target-param-data-ratio 8 --packing crop"
    KEEP="--keep taught smoltalk:10000 arc-easy arc-challenge identity:500 spelling:300 counting:300 arithmetic:300"
    BASE_EVAL="--tasks core bpb"
    MID_EVAL="--tasks chat --max-per-task 200"
    CHAT_EVAL="--tasks chat"
}

preset_gpu() {
    preset_speedrun
    TOK="--data climbmix:26"
    PRETRAIN="--depth 12"
    RL="--num-iterations 120"
}

# `stage` puts the paths in place of @TEXT and @CHATS, so that they may hold spaces. PRETRAIN waits for the tokens.
preset_own() {
    TOK="--data @TEXT --vocab-size 8192"
    MID="--data @CHATS"
    SFT="--data @CHATS"
    KEEP="--keep taught"
    BASE_EVAL="--tasks bpb"
    CHAT_EVAL="--tasks heldout --max-per-task 200 --max-new-tokens 256"
}

# The deepest model that four passes over the text can feed, at about 12 tokens for each weight in its layers.
size_to_tokens() {
    local tokens depth=2 context=512 batch=4096
    tokens=$(($(cat "$RUN"/tokens/train_*.tokens | wc -c) / 2))
    while [ $depth -lt 12 ] && [ $((12 * 12 * 64 * 64 * (depth + 2) ** 3)) -le $((4 * tokens)) ]; do depth=$((depth + 2)); done
    if [ $depth -gt 4 ]; then context=1024 batch=$((8192 * depth)); fi
    local steps=$((4 * tokens / batch + 1)) enough=$((12 * 12 * 64 * 64 * (depth + 2) ** 3 / batch))
    PRETRAIN="--depth $depth --head-dim 64 --max-seq-len $context --total-batch-size $batch"
    PRETRAIN+=" --num-iterations $((steps < enough ? steps : enough))"
}

# ---- The stages, in order

# Run a script, and pass on a request to stop, so that it can save first.
script() {
    trap 'kill -TERM $! 2>/dev/null || true; wait; exit 143' TERM INT HUP
    "$PYTHON" ${TRIAL:+"$HERE/tools/trial.py" "$TRIAL"} "$HERE/$1.py" "${@:2}" &
    wait $!
    trap - TERM INT HUP
}

# NAME, its flags as one string, and then any arguments that go before those.
stage() {
    local name=$1 flags=$2 word
    shift 2
    for word in $flags; do
        case $word in
            @TEXT) word=$TEXT ;;
            @CHATS*) word=$CHATS${word#@CHATS} ;;
        esac
        set -- "$@" "$word"
    done
    script "$name" "$@"
}

# NAME, the preset's flags and the user's. The demo's own need neither a check nor a download.
try() { [[ -z $3 && (-z $2 || $PRESET == demo) ]] || stage "$1" "$2 $3" --download-only; }

# The demo is too small to be worth the wait.
check_disk() {
    [[ ${SKIP_CHECK:-0} == 0 && ($PRESET != demo || -n $TOK_FLAGS$PRETRAIN_FLAGS) && -z $TRIAL ]] || return 0
    stage pretrain "$PRETRAIN $PRETRAIN_FLAGS $1" --dry-run --preset-in "$RUN" --tok="$TOK $TOK_FLAGS"
}

# What a stage does, and what to watch.
purpose() {
    case $1 in
        tok) echo "learn which pieces of words are common, and cut the text into these tokens; the more bytes in each, the better." ;;
        pretrain) echo "learn to predict the next token; watch val_bpb fall, which is the bits that a byte of unseen text takes." ;;
        midtrain) echo "learn to take turns and to use the calculator, from many conversations; val_bpb is now of unseen replies." ;;
        sft) echo "imitate a few chosen conversations, one to a row as in chat; val_bpb starts high where their lessons are new." ;;
        rl) echo "sample replies, and favour those that earn more; watch pass@1 rise (right at the first try), and keep_bpb (of replayed lessons) stay low." ;;
    esac
}

train() {
    title "$1: $(purpose "$1")"
    [ "$1" != "$REDO" ] || OVERWRITE=--overwrite # and so for every stage after it
    stage "$@" $OVERWRITE
}

evaluate() {
    [ -n "$2" ] || return 0
    stage core_eval "$2 $EVAL_FLAGS" --from "$RUN/$1" --data "$RUN/tokens" --json "$RUN/$1/eval.json"
}

pipeline() {
    local last=rl stages=4 portable="" only=""
    [[ $PRESET != own || -n $RL_FLAGS ]] || last=sft stages=3 # conversations alone give no reward
    [ "$COMMAND" != prepare ] || stages=0
    [ "${PORTABLE:-0}" = 0 ] || portable=--portable
    [ "${SKIP_CHECK:-0}" = 0 ] || only=--devices-only
    if [[ $COMMAND != prepare && ($PRESET == gpu || $PRESET == speedrun) ]]; then # or JAX may fall back on the CPU
        title "Checking the devices"
        script tools/check --no-sweep --no-cpu --like="$PRETRAIN $PRETRAIN_FLAGS" $only
    fi
    # So that a typo or a failed download costs no training.
    [ "$PRESET" = demo ] || title "Checking every stage's flags and data"
    try pretrain "" "$PRETRAIN_FLAGS"
    [ -z "$PRETRAIN" ] || check_disk "$portable --stages $stages"
    try midtrain "$MID" "$MID_FLAGS"
    try sft "$SFT" "$SFT_FLAGS"
    [ $last != rl ] || try rl "$RL $KEEP" "$RL_FLAGS"
    for flags in "$BASE_EVAL" "$CHAT_EVAL"; do [ -z "$flags" ] || try core_eval "$flags" "$EVAL_FLAGS"; done

    [ "$COMMAND" != trial ] || begin_trial
    train tok "$TOK $portable $TOK_FLAGS" --out "$RUN/tokens"
    [ "$COMMAND" != prepare ] || return 0
    [ -n "$PRETRAIN" ] || { size_to_tokens; check_disk "$portable --stages $stages"; }
    train pretrain "$PRETRAIN $portable $PRETRAIN_FLAGS" --data "$RUN/tokens" --out "$RUN/base"
    evaluate base "$BASE_EVAL"
    train midtrain "$MID $MID_FLAGS" --from "$RUN/base" --out "$RUN/mid"
    evaluate mid "$MID_EVAL"
    train sft "$SFT $SFT_FLAGS" --from "$RUN/mid" --out "$RUN/sft"
    evaluate sft "$CHAT_EVAL"
    if [ $last = rl ]; then
        train rl "$RL $KEEP $RL_FLAGS" --from "$RUN/sft" --out "$RUN/rl"
        evaluate rl "$CHAT_EVAL"
    fi
    if [ -n "$TRIAL" ]; then
        title "The whole run, from what was timed"
        "$PYTHON" "$HERE/tools/trial.py" "$TRIAL"
    elif [ "$HOST_ID" = 0 ]; then
        show "$RUN/$last"
    fi
}

# From here on, tools/trial.py runs each script. What they write goes to a new folder, which is removed at the end.
begin_trial() {
    mkdir -p "$RUN"
    RUN=$(mktemp -d "$RUN/trial.XXXX")
    TRIAL=$RUN/times.jsonl
    trap 'trap "" TERM INT HUP; rm -rf "$RUN"' EXIT
}

show() {
    script core_eval --report "$RUN"
    if [[ -n ${JAXCHAT_COORDINATOR:-} || ${SLURM_STEP_NUM_TASKS:-1} -gt 1 || ${TPU_WORKER_HOSTNAMES:-} == *,* ]]; then
        : # one host of several cannot sample alone
    elif [[ $PRESET == own && -n $CHAT_EVAL ]]; then
        title "Questions of yours that it was not trained on"
        stage core_eval "$CHAT_EVAL --max-per-task 3 --show 3" --from "$1" >/dev/null
    else
        title "A conversation"
        script chat --from "$1" --temperature 0 --max-tokens 48 \
            -p "Who are you?" -p "What is 127 times 46?" -p "Spell the word freedom."
    fi
    printf '\nTo carry on:  %q %q --from %q\n' "$PYTHON" "$HERE/chat.py" "$1"
}

run_preset() {
    PRESET=$1 RUN=${RUN_DIR:-${JAXCHAT_RUNS:-$HERE/runs}/$1} REDO=${REDO:-} OVERWRITE=""
    [ "${FRESH:-0}" = 0 ] || REDO=tok
    grep -Eqx 'tok|pretrain|midtrain|sft|rl' <<<"${REDO:-tok}" || fail "REDO takes tok, pretrain, midtrain, sft or rl, not '$REDO'"
    declare -F "preset_$PRESET" >/dev/null || fail "there is no preset called '$PRESET'; see ./run.sh --help"
    [[ $# == 1 || $PRESET == own ]] || fail "unexpected argument '$2'; flags go in PRETRAIN_FLAGS and the like"
    unset TEXT CHATS
    [ $# != 3 ] || TEXT=$(absolute "$2") CHATS=$(absolute "$3") # so a folder called demo is not the built-in data
    "preset_$PRESET"
    source "$HERE/tools/record.sh"
    recall
    [[ $PRESET != own || ($# == [13] && -n $TEXT) ]] || fail "usage: ./run.sh own TEXT CHATS"
    setup
    [[ $HOST_ID != 0 || $COMMAND == trial ]] || remember
    pipeline
}

tune() {
    [[ $# == 1 && $1 != -* ]] || fail "usage: ./run.sh tune CHATS; flags go in SFT_FLAGS, and another model in FROM"
    [ "${REDO:-sft}" = sft ] || fail "tune has one stage, so REDO takes sft, not '$REDO'"
    local run=${RUN_DIR:-${JAXCHAT_RUNS:-$HERE/runs}/tune} overwrite=--overwrite part
    [[ -n ${REDO:-} || ${FRESH:-0} != 0 ]] || overwrite=""
    setup_formats
    for part in "" --ask; do
        stage tools/tune "${SFT_FLAGS:-} $overwrite $part" "$(absolute "$1")" ${FROM:+--from "$FROM"} --out "$run"
    done
}

COMMAND=${1:-demo}
[ $# = 0 ] || shift
case $COMMAND in
    -h | --help | help) sed -n '2,/^set /s/^# \{0,1\}//p' "$HERE/run.sh" ;;
    setup) setup ;;
    check | compare) setup; script "tools/$COMMAND" "$@" ;;
    convert) setup; script tools/write_plain "$@" ;;
    export) setup_formats; script tools/export "$@" ;;
    import) setup_formats; script tools/import_llama "$@" ;;
    tune) tune "$@" ;;
    test | test-tpu | test-gpu | test-interop) source "$HERE/tests/commands.sh" ;;
    prepare | trial) [ $# -gt 0 ] || fail "usage: ./run.sh $COMMAND PRESET"; run_preset "$@" ;;
    *) run_preset "$COMMAND" "$@" ;;
esac
