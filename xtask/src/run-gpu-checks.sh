#!/usr/bin/env bash
# Usage: run-gpu-checks.sh [tests] [examples] [replays] [leaks] [soak] [c] [c10] [python] [differential] [bench] [jobs] [engines] [spill] [contract] [run] [server]
# The default is all that were packed.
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

install_wheel() {
    export PYTHONPATH=$PWD/site${PYTHONPATH:+:$PYTHONPATH}
    [ -d site ] || python3 -m pip install -q --no-index --target site python/*.whl
}

run_c_program() {
    local runtime=${CUDA_HOME:-/usr/local/cuda}/lib64
    cc -pthread -Isite/vramp/include "python/$1.c" "$PWD/site/vramp/lib/libvramp.so" \
        -L"$runtime" -Wl,-rpath,"$runtime" -lcudart -o site/program && site/program
}

# The argument is the route by which the program finds the driver.
keeps_the_contract() {
    ROUTE=$1 programs/contract > programs/alone.txt &&
        ROUTE=$1 bin/vramp run -- programs/contract | diff programs/alone.txt -
}

has_status() {
    "${@:2}"
    [ $? = "$1" ]
}

if [ $# = 0 ]; then
    if [ -d c10 ]; then set -- c10; fi
    if [ -d bin ] || [ $# = 0 ]; then set -- tests examples replays leaks soak c "$@" python differential bench jobs engines spill contract run server; fi
fi
for part; do
    case $part in
    tests) for test in tests/*; do check "$test" --ignored --test-threads=1 --quiet --skip another_user --skip browser::; done ;;
    examples) for example in examples/*; do check "$example"; done ;;
    replays)
        for trace in traces/*.gz; do check bin/vramp replay --backend cuda --verify --json "$trace"; done
        check bin/vramp compare --backend cuda traces/gpt2_fixed.csv.gz
        check bin/vramp doctor
        check bin/vramp doctor --gpus
        ;;
    leaks) check bin/vramp leak-check --backend cuda --cycles 200 ;;
    soak)
        check bin/vramp-soak --cuda --seconds 180
        # Only `direct` lets it see an overrun, and only `paged` maps pages.
        for strategy in direct paged; do
            check compute-sanitizer --error-exitcode 1 --report-api-errors no \
                bin/vramp-soak --cuda --seed 2 --operations 1 --strategy "$strategy"
        done
        ;;
    c) install_wheel; for name in program spill; do check run_c_program $name; done ;;
    c10) check c10/c10-checks ;;
    python) install_wheel; check python3 -m pytest -q python ;;
    differential) install_wheel; check env -C python/tests python3 -m differential --processes 6 ;;
    jobs) install_wheel; check python3 python/benchmark/run.py ;;
    engines) install_wheel; for name in sending sleeping; do check python3 python/benchmark/$name.py; done ;;
    spill) install_wheel; check python3 python/benchmark/spilling.py ;;
    contract)
        for name in contract leaks; do cc -g -pthread programs/$name.c -o programs/$name; done
        for route in libcuda.so.1 per-thread; do check keeps_the_contract $route; done
        check has_status 0 bin/vramp run --leak-check -- programs/leaks clean
        for mode in planted growing; do check has_status 23 bin/vramp run --leak-check -- programs/leaks $mode; done
        ;;
    run) check env PATH="$PWD/bin:$PATH" python3 python/benchmark/running.py programs ;;
    server) check bin/llm-server check; check python3 python/benchmark/serving.py bin ;;
    bench)
        for suite in cache shapes buffers graphs pinned ipc recording; do check bin/vramp-bench --suite "$suite"; done
        install_wheel
        check bin/vramp-bench --suite c-library --library "$PWD/site/vramp/lib/libvramp.so"
        ;;
    *)
        echo "unknown part '$part': expected tests, examples, replays, leaks, soak, c, c10, python, differential, bench, jobs, engines, spill, contract, run or server" >&2
        exit 2
        ;;
    esac
done
printf '%s\n' "" "${report[@]}"
exit $status
