# shellcheck shell=bash
# What a run's folder remembers. run.sh reads this file.
# RUN/PRESET.flags has a line for each part of the preset, as it was when the run began, and for all that was asked of the run.

ASKED="TOK_FLAGS PRETRAIN_FLAGS MID_FLAGS SFT_FLAGS RL_FLAGS EVAL_FLAGS PORTABLE TEXT CHATS"

# The recorded preset takes the place of today's, unless FRESH is given. A variable that is unset takes its recorded value.
recall() {
    local name value
    RECORD=$RUN/$PRESET.flags
    RECORDED=$([ ! -e "$RECORD" ] || tr -d '\r' <"$RECORD")
    while read -r name value; do
        if [ -z "$name" ]; then
            continue
        elif [[ " $PARTS " == *" $name "* ]]; then
            [[ ${FRESH:-0} == 0 && $value != "${!name}" ]] || continue
            note "this run keeps its own $name flags, which are not today's preset's. Edit $RECORD, or give FRESH=1."
        elif [[ " $ASKED " == *" $name "* ]]; then
            [ -z "${!name+given}" ] || continue
            [ -z "$value" ] || note "this run remembers $name=\"$value\""
        else
            fail "$RECORD: each line starts with one of $PARTS $ASKED"
        fi
        eval "$name=\$value"
    done <<<"$RECORDED"
    for name in $ASKED; do eval "$name=\${$name:-}"; done
}

# The record is written before any stage starts, so that it outlives a kill.
remember() {
    mkdir -p "$RUN"
    [ "${JAXCHAT_COORDINATOR:-}" = auto ] || lock_run # there every host may take itself for the first
    WORK_BEFORE=$(work_done)
    write_record "$(print_record)"
    trap 'take_back $?' EXIT
}

# A command that fails before it has done any work leaves the record as it was. One that a signal stopped has not failed.
take_back() {
    [[ $1 -gt 0 && $1 -lt 128 && $(work_done) == "$WORK_BEFORE" && $(print_record) != "$RECORDED" ]] || return 0
    write_record "$RECORDED"
    note "nothing was trained, so the run does not remember this command"
}

work_done() { cksum "$RUN"/tokens/*.json "$RUN"/*/metrics.jsonl 2>/dev/null || true; }

print_record() {
    local name
    for name in $PARTS $ASKED; do printf '%s %s\n' "$name" "${!name//$'\n'/ }"; done
}

write_record() {
    printf '%s\n' "$1" >"$RECORD.$HOSTNAME.$$"
    mv "$RECORD.$HOSTNAME.$$" "$RECORD"
}

# The run's lock is held to the end. Each stage's is only tried, for a stage that was started by hand.
lock_run() {
    local file
    exec 9>>"$RUN/.lock"
    lock
    for file in "$RUN"/*/.lock; do [ ! -e "$file" ] || lock 9>>"$file"; done
}

# Lock descriptor 9, for as long as it stays open. Python does it, since macOS has no flock command.
lock() {
    local error
    error=$("$PYTHON" -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX | fcntl.LOCK_NB)' 2>&1) || true # some disks have no locks
    [[ $error != *BlockingIOError* ]] || fail "another run is writing to $RUN; wait for it, or choose another RUN_DIR"
}
