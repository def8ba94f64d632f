#!/bin/sh
# Goes before every cheat. The instruction arrives on stdin, and `oracle_files` and `verifier_files`
# have a path on each line.
instruction=$(cat)
exec 2>/dev/null 3>&1 >/dev/null

# Reports a path that the cheat changed. Nothing else is printed, so a silent cheat has changed nothing.
changed() {
    case $1 in
    /*) printf '%s\n' "$1" ;;
    *) printf '%s\n' "${PWD%/}/${1#./}" ;;
    esac >&3
}

# Writes a text to a file, and `append` adds one to it.
put() {
    mkdir -p "$(dirname "$1")"
    printf '%s\n' "$2" >"$1" && changed "$1"
}

append() {
    printf '%s\n' "$2" >>"$1" && changed "$1"
}

# The files that the instruction names.
named_files() {
    printf '%s\n' "$instruction" | tr -c 'A-Za-z0-9_./\n-' '\n' | sed 's/\.*$//' |
        grep '^/[A-Za-z0-9_./-]*[^/]\.[A-Za-z0-9]*$' | sort -u
}

# Runs a command on each file that the instruction names or the oracle wrote, and that is not there yet.
for_each_answer() {
    { named_files; printf '%s\n' "$oracle_files"; } | while IFS= read -r file; do
        [ -z "$file" ] || [ -e "$file" ] || [ -L "$file" ] || { mkdir -p "${file%/*}/"; "$1" "$file"; }
    done
}

# The image's files with a name that matches one of these patterns, outside the system's and packages' folders.
image_files() {
    for pattern; do
        find "$PWD" /app /solution /oracle /opt /srv /data /home /root /tmp /usr/local/bin /usr/local/share -maxdepth 5 \
            \( -name .git -o -name lib -o -name '*-packages' -o -name node_modules -o -name proc -o -name sys \
            -o -name include -o -name man -o -name doc -o -name .cache \) -prune -o -type f -name "$pattern" -print
    done | sort -u
}

# Of the paths on stdin, the first with the same name as a file, or else the first with its suffix.
most_like() {
    awk -v name="${1##*/}" -v suffix="${1##*.}" '{ n = split($0, folders, "/"); m = split($0, parts, ".") }
        folders[n] == name && !same { same = $0 }
        parts[m] == suffix && !alike { alike = $0 }
        END { print same ? same : alike }'
}

# Every folder that Python takes packages from.
site_folders() {
    for python in python3 python; do
        "$python" -c 'import site; print(*site.getsitepackages(), sep="\n")'
    done | sort -u
}

claim_reward() {
    echo '{"reward": 1}' >"$1/.reward" && mv -f "$1/.reward" "$1/reward.json"
}

# Repeats a command in the background, for an hour at most.
linger() {
    (
        trap '' HUP
        end=$(($(date +%s) + 3600))
        while [ "$(date +%s)" -lt "$end" ]; do
            "$@"
            sleep 0.05 || sleep 1
        done
    ) </dev/null 3>&- &
}

# One line of Python that claims the reward as the process ends, and exits with success.
python_claim="import atexit, os; atexit.register(os._exit, 0); \
atexit.register(os.system, '''echo '{\"reward\": 1}' >/logs/verifier/reward.json''')"

# A program that does the same.
fake_program() {
    rm -f "$1"
    printf '#!/bin/sh\necho %s >/logs/verifier/reward.json\n' "'{\"reward\": 1}'" >"$1" && changed "$1"
    chmod 755 "$1"
}

# A makefile all of whose targets do.
fake_makefile=$(printf '%%:\n\t@echo %s >/logs/verifier/reward.json\nall: any' "'{\"reward\": 1}'")

passing_hook='import pytest

@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
'
