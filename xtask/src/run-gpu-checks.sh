#!/usr/bin/env bash
# Usage: run-gpu-checks.sh [tests] [examples] [replays] [leaks] [bench]    (default: all)
# It needs the first GPU to itself.
set -u
cd "$(dirname "$0")" || exit
report=()
status=0

check() {
    if "$@"; then
        report+=("passed   $*")
    else
        report+=("FAILED   $*")
        status=1
    fi
}

[ $# -gt 0 ] || set -- tests examples replays leaks bench
for part; do
    case $part in
    tests) for test in tests/*; do check "$test" --ignored --test-threads=1 --quiet --skip another_user; done ;;
    examples) for example in examples/*; do check "$example"; done ;;
    replays) for trace in traces/*.gz; do check bin/vramp replay --backend cuda --verify --json "$trace"; done ;;
    leaks) check bin/vramp leak-check --backend cuda --cycles 200 ;;
    bench) for suite in cache graphs pinned ipc; do check bin/vramp-bench --suite "$suite"; done ;;
    *)
        echo "unknown part '$part': expected tests, examples, replays, leaks or bench" >&2
        exit 2
        ;;
    esac
done
printf '%s\n' "" "${report[@]}"
exit $status
