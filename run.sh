#!/usr/bin/env bash
# From raw text to a chatbot. If a run stops, the same command carries on from where it was.
#
#   ./run.sh                  the demo: every stage on a CPU, with no download but packages
#   ./run.sh laptop           ClimbMix at depth 6: hours on a CPU
#   ./run.sh gpu              ClimbMix at depth 12, for one GPU
#   ./run.sh speedrun         nanochat's depth-24 GPT-2 run, for a TPU v6e-8 or 8 H100s
#   ./run.sh own TEXT CHATS   a file or folder of your text, and one of your conversations
#   ./run.sh prepare PRESET   only download and tokenize, which needs no accelerator
#   ./run.sh check [FLAGS]    check that the devices compute rightly, and find their fastest settings
#   ./run.sh compare FLAGS    train with and without a change, over several seeds, and say whether it helped
#   ./run.sh export FLAGS     write a model for nanochat, transformers, or llama.cpp and Ollama
#   ./run.sh convert FILE --out OUT.jsonl   write a data file in the plain form, to show what is made of it
#   ./run.sh setup            only make .venv
#   ./run.sh test             lint, types and tests
#   ./run.sh test-tpu [FLAGS] compile the speedrun for a TPU v6e-8 and check the result, on Linux with no TPU
#   ./run.sh test-gpu [FLAGS] the same for eight H100s, with no GPU
#   ./run.sh test-interop     test against transformers, llama.cpp, Ollama, the trackers and real clients
#
#   RUN_DIR          where to write, in place of runs/PRESET
#   FRESH=1          start again, discarding what is there
#   REDO=STAGE       discard only tok, pretrain, midtrain, sft or rl, and the stages after it
#   PORTABLE=1       train a plainer model, which llama.cpp, Ollama and stock transformers can run
#   SKIP_CHECK=1     start the gpu and speedrun presets without checking the kernels
#   JAXCHAT_PYTHON   a Python that has the packages already, in place of .venv
#   JAXCHAT_VENV     a new folder for the packages, in place of .venv
#   TOK_FLAGS, PRETRAIN_FLAGS, MID_FLAGS, SFT_FLAGS, RL_FLAGS, EVAL_FLAGS   added to that stage, and they win
set -euo pipefail
HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
VENV=${JAXCHAT_VENV:-$HERE/.venv}
PYTHON=${JAXCHAT_PYTHON:-$VENV/bin/python}

fail() { echo "error: $*" >&2; exit 1; }
several_hosts() {
    [ -n "${JAXCHAT_COORDINATOR:-}" ] || [ "${SLURM_STEP_NUM_TASKS:-1}" -gt 1 ] || [[ ${TPU_WORKER_HOSTNAMES:-} == *,* ]]
}
title() { printf '\n== %s\n' "$*" >&2; }

# ---- Set-up

make_venv() {
    local python
    [ -e "$VENV/pyvenv.cfg" ] || [ -z "$(ls -A "$VENV" 2>/dev/null)" ] || fail "$VENV is no venv, and making one would empty it"
    for python in python3 python3.12 python3.11 python3.13 python3.14; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            if command -v uv >/dev/null; then uv venv -q --clear --python "$python" "$VENV"; return; fi
            "$python" -m venv --clear "$VENV" || fail "$python cannot make a venv; install its venv package, or uv"
            return
        fi
    done
    command -v uv >/dev/null || fail "jaxchat needs Python 3.11 or later. 'pip install uv' and run this again: uv fetches one."
    uv venv -q --clear --python 3.12 "$VENV"
}

# Install once for each distinct request: NAME, then the installer's arguments.
install() {
    local stamp=$VENV/.installed-$1 wanted word
    shift
    wanted=$(for word in "$@"; do if [ -f "$word" ]; then cat "$word"; else echo "$word"; fi; done | cksum)
    [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ] || return 0
    title "Installing packages into $VENV"
    if command -v uv >/dev/null; then
        uv pip install -q --python "$PYTHON" "$@"
    else
        "$PYTHON" -m pip --version >/dev/null 2>&1 || "$PYTHON" -m ensurepip >/dev/null
        "$PYTHON" -m pip install -q --no-compile --no-warn-conflicts "$@"
    fi
    echo "$wanted" >"$stamp"
}

jax_version() { sed -n 's/^jax==//p' "$HERE/requirements.txt"; }

# CUDA 13 needs driver 580 and cards of compute capability 7.5. A venv keeps the CUDA that it has, since two would clash.
cuda_extra() {
    local extra
    for extra in cuda12 cuda13; do
        if compgen -G "$VENV/lib/*/site-packages/jax_${extra}_plugin" >/dev/null; then echo $extra; return; fi
    done
    { nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null || true; } |
        LC_ALL=C awk -F, '$1 + 0 < 580 || $2 + 0 < 7.5 { old = 1 } END { print (old || !NR) ? "cuda12" : "cuda13" }'
}

setup() {
    [ -z "${JAXCHAT_PYTHON:-}" ] || return 0
    [ -e "$VENV/.installed-core" ] && [ -x "$PYTHON" ] || make_venv
    install core --no-deps -r "$HERE/requirements.txt"
    if [ "${JAX_PLATFORMS:-}" = cpu ]; then
        return 0
    elif nvidia-smi -L 2>/dev/null | grep -q GPU; then
        install cuda "jax[$(cuda_extra)]==$(jax_version)"
    elif [ -e /dev/accel0 ] || { [ -e /dev/vfio/0 ] && grep -qs 0x1ae0 /sys/bus/pci/devices/*/vendor; }; then
        install tpu "jax[tpu]==$(jax_version)" # 0x1ae0 is Google's PCI vendor number
    fi
}

run_tests() {
    export JAX_PLATFORMS=cpu
    unset PYTHONDONTWRITEBYTECODE # or each of the scripts that the tests start compiles all of JAX's source again
    setup
    [ -n "${JAXCHAT_PYTHON:-}" ] || install tests -r "$HERE/tests/requirements.txt"
    cd "$HERE"
    "$PYTHON" -m ruff check .
    "$PYTHON" -m ruff format --check --quiet .
    "$PYTHON" -m mypy
    "$PYTHON" -m pytest -n 2 --dist worksteal "$@"
}

# The compilers take 700 MB and 6 GB, so each gets an environment of its own. unshare cuts them off from the network.
test_compiled() {
    local chip=$1 extra=$2
    shift 2
    command -v unshare >/dev/null || fail "this compiler needs Linux, and its unshare command"
    export JAX_PLATFORMS=cpu
    VENV=$HERE/.venv-$chip
    PYTHON=${JAXCHAT_PYTHON:-$VENV/bin/python}
    setup
    [ -n "${JAXCHAT_PYTHON:-}" ] || install "$extra" "jax[$extra]==$(jax_version)"
    unshare --map-root-user --net "$PYTHON" "$HERE/tests/bench/$chip.py" "$@"
}

# The other programs take gigabytes, so they too get an environment of their own.
test_interop() {
    export JAX_PLATFORMS=cpu
    unset PYTHONDONTWRITEBYTECODE
    VENV=$HERE/.venv-interop
    PYTHON=${JAXCHAT_PYTHON:-$VENV/bin/python}
    setup
    local file wanted=("$(grep '^pytest==' "$HERE/tests/requirements.txt")")
    for file in "$HERE"/tests/interop/requirements-*.txt; do wanted+=(-r "$file"); done
    [ -n "${JAXCHAT_PYTHON:-}" ] || install interop "${wanted[@]}"
    "$HERE/tests/interop/programs.sh" "$VENV/programs"
    cd "$HERE"
    PATH=$PATH:$VENV/programs/bin "$PYTHON" -m pytest -o testpaths=tests/interop "$@"
}

# ---- Presets. Each sets the flags of the five stages, what RL keeps, and the evaluations after them.

FLAG_SETS="TOK PRETRAIN MID SFT RL KEEP BASE_EVAL MID_EVAL CHAT_EVAL"
for name in $FLAG_SETS; do printf -v "$name" %s ""; done

preset_demo() {
    export JAX_PLATFORMS=${JAX_PLATFORMS:-cpu}
    TOK="--data demo --vocab-size 1024"
    # The sizing rules were fitted near depth 12. A model this small learns faster at higher rates.
    PRETRAIN="--depth 2 --head-dim 32 --max-seq-len 128 --total-batch-size 2048 --num-iterations 240 --warmup-steps 10
        --matrix-lr 0.16 --embedding-lr 0.6 --unembedding-lr 0.016 --weight-decay 0.03 --eval-every 80 --eval-tokens 8192"
    # Each stage has a lesson of its own. Midtraining teaches the calculator and spelling.
    MID="--data arithmetic:13000 stories:1200 spelling:4500 counting:1200 long-stories:50
        --init-lr-frac 1.2 --eval-every 100 --eval-tokens 4096"
    # SFT teaches who it is, and to take turns. New words need a high rate on the head.
    SFT="--data identity:1500 small-talk:100 arithmetic:1000 stories:300 long-stories:40 spelling:500 counting:1100
        --examples-per-step 16 --init-lr-frac 1.5 --unembedding-lr 0.03 --eval-every 50 --eval-tokens 4096"
    # RL teaches long stories, of which the model has seen just enough to get some right.
    RL="--data long-stories:1000 stories:300 --val-data long-stories:test --init-lr-frac 2 --num-iterations 70
        --num-samples 4 --max-new-tokens 32 --eval-every 14 --eval-examples 32 --eval-samples 4"
    # Long stories tempt it to take two steps whatever the question, so short ones are replayed most.
    KEEP="--keep arithmetic:500 stories:700 spelling:200 counting:200 identity:400 --keep-rows 48"
    CHAT_EVAL="--tasks arithmetic stories long-stories spelling counting identity --max-new-tokens 48"
    MID_EVAL=$CHAT_EVAL
}

preset_speedrun() {
    TOK="--data climbmix:170"
    PRETRAIN="--depth 24 --target-param-data-ratio 8 --packing crop"
    KEEP="--keep smoltalk:10000 arc-easy arc-challenge identity:500 spelling:300 counting:300 arithmetic:300"
    BASE_EVAL="--tasks core bpb"
    CHAT_EVAL="--tasks chat"
}

preset_gpu() {
    preset_speedrun
    TOK="--data climbmix:26"
    PRETRAIN="--depth 12"
    RL="--num-iterations 120"
}

preset_laptop() {
    TOK="--data climbmix:1 --vocab-size 8192"
    PRETRAIN="--depth 6 --head-dim 64 --max-seq-len 512 --window-pattern L --total-batch-size 16384
        --num-iterations 1500 --eval-every 100 --eval-tokens 65536 --sample-every 100"
    MID="--data smoltalk:10000 mmlu:3000 gsm8k arithmetic:15000 stories:3000 long-stories:200
        spelling:8000 counting:3000 identity:1500 --eval-tokens 65536"
    SFT="--data smoltalk:1000 arc-easy:300 gsm8k:300 arithmetic:300 spelling:100 identity:100 --eval-tokens 65536"
    RL="--data long-stories stories --num-iterations 30 --num-samples 8 --max-new-tokens 48 --eval-examples 100"
    KEEP="--keep smoltalk:1000 arc-easy:300 arithmetic:300 spelling:100 identity:100"
    BASE_EVAL="--tasks core bpb --max-per-task 50 --eval-tokens 65536"
    CHAT_EVAL="--tasks chat arithmetic long-stories --max-per-task 50 --max-new-tokens 256"
}

preset_own() {
    [ $# = 2 ] || fail "usage: ./run.sh own TEXT CHATS"
    TEXT=$1 CHATS=$2 # `stage` puts these in place of @TEXT and @CHATS, so that they may hold spaces
    # So that a folder called demo or stories is not taken for the built-in data.
    [[ $TEXT == /* ]] || TEXT=./$TEXT
    [[ $CHATS == /* ]] || CHATS=./$CHATS
    TOK="--data @TEXT --vocab-size 8192 --keep-marks"
    MID="--data @CHATS --fit-data"
    SFT="--data @CHATS --fit-data --init-lr-frac 0.5"
    KEEP="--keep @CHATS"
    BASE_EVAL="--tasks bpb"
    CHAT_EVAL="--tasks @CHATS:heldout --max-per-task 200 --max-new-tokens 256"
}

# The deepest model that four passes over the text can feed, at about 12 tokens for each weight in its layers.
size_to_tokens() {
    local tokens depth=2 context=512 batch=4096
    tokens=$(($(cat "$RUN"/tokens/train_*.tokens | wc -c) / 2))
    while [ $depth -lt 12 ] && [ $((12 * 12 * 64 * 64 * (depth + 2) ** 3)) -le $((4 * tokens)) ]; do depth=$((depth + 2)); done
    if [ $depth -gt 4 ]; then context=1024 batch=$((8192 * depth)); fi
    local steps=$((4 * tokens / batch + 1)) enough=$((12 * 12 * 64 * 64 * (depth + 2) ** 3 / batch))
    PRETRAIN="--depth $depth --head-dim 64 --max-seq-len $context --total-batch-size $batch
        --num-iterations $((steps < enough ? steps : enough))"
}

# ---- A run ends on the flags that it began with, whatever has become of its preset. RUN/PRESET.flags holds them.

print_flags() {
    local name
    for name in $FLAG_SETS; do echo "$name" ${!name}; done
}

recall_flags() {
    [ "${FRESH:-0}" = 0 ] || return 0
    local name flags preset
    preset=$(print_flags)
    if [ -e "$RUN/$PRESET.flags" ]; then
        while read -r name flags; do
            [[ " $FLAG_SETS " == *" $name "* ]] || fail "$RUN/$PRESET.flags: each line starts with one of $FLAG_SETS"
            printf -v "$name" %s "$flags"
        done < <(tr -d '\r' <"$RUN/$PRESET.flags" | grep '[^[:space:]]')
    elif [ -d "$RUN/tokens" ]; then
        earlier_flags
    fi
    [ "$(print_flags)" = "$preset" ] || echo "note: this run keeps its own flags, which are not today's preset's." \
        "Edit them in $RUN/$PRESET.flags, or start again with FRESH=1." >&2
}

record_flags() {
    mkdir -p "$RUN"
    local partial=$RUN/$PRESET.flags.$$.$RANDOM # several hosts may write at the same time
    print_flags >"$partial"
    mv "$partial" "$RUN/$PRESET.flags"
}

# ---- Earlier releases. They recorded no flags, so this gives those in which their presets differed from today's.

earlier_flags() {
    if [ "$PRESET" = demo ]; then
        TOK="--data demo --vocab-size 4096"
        PRETRAIN="--depth 4 --aspect-ratio 32 --head-dim 64 --max-seq-len 256 --total-batch-size 4096 --num-iterations 480
            --matrix-lr 0.08 --embedding-lr 0.6 --unembedding-lr 0.016 --weight-decay 0.07
            --eval-every 120 --eval-tokens 16384 --save-minutes 1"
        MID="--data arithmetic:16000 stories:2500 spelling:6000 counting:3000 identity:1500 small-talk:1500 long-stories:100
            --eval-every 100 --eval-tokens 8192 --save-minutes 1"
        SFT="--data arithmetic:600 stories:200 long-stories:15 spelling:300 counting:100 identity:100
            --init-lr-frac 0.2 --eval-every 15 --eval-tokens 8192"
        RL="--data long-stories:4000 stories:4000 arithmetic:1000 --val-data long-stories:test --init-lr-frac 1
            --num-iterations 80 --examples-per-step 16 --num-samples 4 --max-new-tokens 32
            --eval-every 20 --eval-examples 128 --eval-samples 4 --save-minutes 1"
        KEEP="--keep arithmetic:300 stories:1000 spelling:300 counting:300 identity:200"
        CHAT_EVAL="--tasks arithmetic stories long-stories spelling counting identity --max-new-tokens 48"
        MID_EVAL=""
    elif [ "$PRESET" = own ]; then
        TOK="--data @TEXT --vocab-size 8192" MID="--data @CHATS:x3" SFT="--data @CHATS --init-lr-frac 0.2" CHAT_EVAL=""
    fi
    local saved=("$RUN"/sft/step_*)
    if [ -e "${saved[0]}" ] && [ ! -e "$RUN/sft/edition-2" ]; then # the first release did not leave that file
        echo "note: $RUN has no $PRESET.flags, and is taken for a run of the first release, so RL gets no --keep" >&2
        KEEP=""
        [ "$PRESET" != demo ] || SFT=${SFT/long-stories:15/long-stories:60}
    fi
}

# ---- The pipeline

# Run a script, and pass on a request to stop, so that it can save first.
script() {
    local name=$1
    shift
    trap 'kill -TERM $! 2>/dev/null || true; wait; exit 143' TERM INT
    "$PYTHON" "$HERE/$name.py" "$@" &
    wait $!
    trap - TERM INT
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

train_stage() {
    title "$1"
    JAXCHAT_CURE="To discard this stage and those after it, run the same command with REDO=$1 before it." stage "$@"
}

evaluate() {
    local model=$1 flags=$2
    [ -n "$flags" ] || return 0
    title "core_eval: $model"
    stage core_eval "$flags ${EVAL_FLAGS:-}" --from "$RUN/$model" --data "$RUN/tokens" --json "$RUN/$model/eval.json"
}

# A preset's --keep could undo what other data taught.
review_keep() {
    local why=
    [[ "${MID_FLAGS:-} ${SFT_FLAGS:-}" != *--data* ]] || why="the chat stages have other data than the preset's"
    [[ "${SFT_FLAGS:-} ${RL_FLAGS:-}" != *--field* ]] || why="--fields may not suit the preset's sources"
    RL_KEEP=$KEEP
    [ -z "$why" ] || RL_KEEP=""
    if [[ -n $why && ${RL_FLAGS:-} != *--keep[\ =]* && ($PRESET != own || -n ${RL_FLAGS:-}) ]]; then
        echo "note: RL gets no --keep unless RL_FLAGS has one, since $why" >&2
    fi
}

# The held-out questions are those of the preset's own data, read as SFT reads them.
review_heldout() {
    CHAT_TESTS=$CHAT_EVAL
    [[ $CHAT_EVAL == *:heldout* ]] || return 0
    if [[ "${MID_FLAGS:-} ${SFT_FLAGS:-}" =~ --(val-)?data || (! -e $CHATS && $CHATS == *:*) ]]; then
        echo "note: no held-out questions are asked, since the chat stages' data are not just the file $CHATS" >&2
        CHAT_TESTS=""
    elif [[ ${SFT_FLAGS:-} == *--fields* ]]; then
        local fields=${SFT_FLAGS#*--fields}
        CHAT_TESTS="$CHAT_EVAL --fields${fields%% --*}"
    fi
    [[ -z $CHAT_TESTS || ${SFT_FLAGS:-} != *--skip-bad* ]] || CHAT_TESTS="$CHAT_TESTS --skip-bad"
}

# What a stage and those after it wrote, and nothing that a user has put beside it. The last goes first, so that a stop
# here leaves none without its parent.
discard() {
    local name names="rl sft mid base"
    case $1 in rl) names=rl ;; sft) names="rl sft" ;; midtrain) names="rl sft mid" ;; esac
    rm -f "$RUN"/report.{md,png}
    for name in $names; do
        rm -f "$RUN/$name"/step_[0-9]*/{checkpoint.msgpack,tokenizer.tiktoken,weights.npz,moments.npz}{,.new}{,.partial}
        rm -f "$RUN/$name"/{step_[0-9]*/metrics.jsonl,metrics.jsonl,summary.json,eval.json}
        rmdir "$RUN/$name"/step_[0-9]* 2>/dev/null || true
    done
}

prepare() {
    if [ "$PRESET" != demo ] && [ "$PRESET" != own ]; then # a failed download should cost no training time
        title "Fetching every stage's data"
        stage midtrain "$MID ${MID_FLAGS:-}" --download-only
        stage sft "$SFT ${SFT_FLAGS:-}" --download-only
        stage rl "$RL $RL_KEEP ${RL_FLAGS:-}" --download-only
        stage core_eval "--tasks core chat ${EVAL_FLAGS:-}" --download-only
    elif [ "$PRESET" = own ]; then
        stage midtrain "$MID ${MID_FLAGS:-}" --download-only
        [ -z "${RL_FLAGS:-}" ] || stage rl "$RL_KEEP $RL_FLAGS" --download-only
    fi
    [ -e "$RUN/$PRESET.flags" ] || record_flags
    [ "$REDO" != tok ] || TOK_FLAGS="--overwrite ${TOK_FLAGS:-}"
    train_stage tok "$TOK ${TOK_FLAGS:-}" --out "$RUN/tokens"
    [ -n "$REDO" ] || return 0
    discard "$REDO"
    [ "${FRESH:-0}" = 0 ] || record_flags
    echo "The earlier run is discarded, from $REDO on. If this one stops, carry on without $AGAIN." >&2
}

# Before any download: JAX falls back on the CPU without a word if it cannot load CUDA.
check_devices() {
    [[ $PRESET == gpu || $PRESET == speedrun ]] || return 0
    title "Checking the devices"
    local check=(--no-sweep --no-cpu) flag
    for flag in --attention-tile --dtype --matmul; do # so that what is checked is what will train
        if [[ ${PRETRAIN_FLAGS:-} =~ ${flag}[\ =]+([a-z0-9]+) ]]; then check+=("$flag" "${BASH_REMATCH[1]}"); fi
    done
    for flag in --remat --plain-xla; do
        if [[ ${PRETRAIN_FLAGS:-} == *"$flag"* ]]; then check+=("$flag"); fi
    done
    [ "${SKIP_CHECK:-0}" = 0 ] || check+=(--devices-only)
    script tools/check "${check[@]}"
}

train() {
    local last=sft
    [ -n "$PRETRAIN" ] || size_to_tokens
    train_stage pretrain "$PRETRAIN ${PRETRAIN_FLAGS:-}" --data "$RUN/tokens" --out "$RUN/base"
    evaluate base "$BASE_EVAL"
    train_stage midtrain "$MID ${MID_FLAGS:-}" --from "$RUN/base" --out "$RUN/mid"
    evaluate mid "$MID_EVAL"
    train_stage sft "$SFT ${SFT_FLAGS:-}" --from "$RUN/mid" --out "$RUN/sft"
    evaluate sft "$CHAT_TESTS"
    if [ "$PRESET" != own ] || [ -n "${RL_FLAGS:-}" ]; then # conversations alone give no reward
        last=rl
        train_stage rl "$RL $RL_KEEP ${RL_FLAGS:-}" --from "$RUN/sft" --out "$RUN/rl"
        evaluate rl "$CHAT_TESTS"
    fi
    [ "${JAXCHAT_HOST_ID:-${SLURM_PROCID:-${TPU_WORKER_ID:-0}}}" = 0 ] || return 0
    script core_eval --report "$RUN"
    if several_hosts; then
        :
    elif [[ $CHAT_TESTS == *:heldout* ]]; then
        title "Questions of yours that it was not trained on"
        stage core_eval "$CHAT_TESTS --max-per-task 3 --show 3" --from "$RUN/$last" >/dev/null
    else
        title "A conversation"
        script chat --from "$RUN/$last" --temperature 0 --max-tokens 48 -p "Who are you?" \
            -p "What is 127 times 46?" -p "Spell the word freedom."
    fi
    printf '\nTo carry on:  %q %q --from %q\n' "$PYTHON" "$HERE/chat.py" "$RUN/$last"
}

PRESET=${1:-demo}
[ $# = 0 ] || shift
case $PRESET in
    setup) setup; exit ;;
    check | compare) setup; script "tools/$PRESET" "$@"; exit ;;
    convert) setup; script tools/write_plain "$@"; exit ;;
    export)
        setup
        [ -n "${JAXCHAT_PYTHON:-}" ] || install export safetensors==0.8.0 tokenizers==0.23.3 gguf==0.19.0
        script tools/export "$@"; exit ;;
    test) run_tests "$@"; exit ;;
    test-tpu) test_compiled tpu tpu "$@"; exit ;;
    test-gpu) test_compiled gpu cuda12 "$@"; exit ;;
    test-interop) test_interop "$@"; exit ;;
    -h | --help | help) sed -n '2,/^set /s/^# \{0,1\}//p' "$HERE/run.sh"; exit ;;
    prepare)
        [ $# -gt 0 ] || fail "usage: ./run.sh prepare PRESET"
        PRESET=$1 ONLY_PREPARE=1
        shift
        ;;
    *) ONLY_PREPARE= ;;
esac
declare -F "preset_$PRESET" >/dev/null || fail "there is no preset called '$PRESET'; see ./run.sh --help"
[ $# = 0 ] || [ "$PRESET" = own ] || fail "unexpected argument '$1'; flags go in PRETRAIN_FLAGS and the like: see ./run.sh --help"
REDO=${REDO:-} AGAIN=REDO=${REDO:-}
[ "${FRESH:-0}" = 0 ] || REDO=tok AGAIN=FRESH=1
[[ $REDO =~ ^(tok|pretrain|midtrain|sft|rl)?$ ]] || fail "REDO takes tok, pretrain, midtrain, sft or rl, not '$REDO'"
if [ -n "$REDO" ] && [ -z "$ONLY_PREPARE" ] && several_hosts; then
    fail "with several hosts, run '$AGAIN ./run.sh prepare $PRESET' on one of them, and then all without ${AGAIN%=*}"
fi
RUN=${RUN_DIR:-${JAXCHAT_RUNS:-$HERE/runs}/$PRESET}
"preset_$PRESET" "$@"
recall_flags
[ "${PORTABLE:-0}" = 0 ] || TOK_FLAGS="--portable ${TOK_FLAGS:-}" PRETRAIN_FLAGS="--portable ${PRETRAIN_FLAGS:-}"
review_keep
review_heldout
setup
[ -n "$ONLY_PREPARE" ] || check_devices
prepare
[ -n "$ONLY_PREPARE" ] || train
