# Stands in for git, and refuses a command that would stop part-way, at a file that the sandbox guards.
# It is no guard itself. checkout_check.py defines real_git, and guarded_git, which limits git to those files.

changed_between() { guarded_git diff --name-only --no-renames --no-ext-diff --ignore-submodules "$@"; }

# Prints the guarded files that git would change, given these arguments.
guarded_changes() {
    while :; do
        case $1 in
            -C) cd -- "$2" && shift 2 || return ;;
            -c) shift 2 || return ;;
            --no-pager | -P) shift ;;
            *) break ;;
        esac
    done
    verb=$1
    case $verb in
        switch | checkout | merge | rebase | pull | reset | stash | cherry-pick | revert) shift ;;
        *) return ;;
    esac
    top=$(real_git rev-parse --show-toplevel) || return

    # Only the operands stay in "$@".
    options=' ' is_value=
    for word; do
        shift
        if [ "$is_value" ]; then
            is_value=
            continue
        fi
        case $verb:$word in
            *:-- | *:-h | *:--help | *:--continue | *:--abort | *:--skip | *:--quit) return ;;
            switch:-[cC] | checkout:-[bB] | merge:-[mFsX] | stash:-m | pull:-[sX] | pull:--depth) is_value=yes ;;
            *:-) set -- "$@" '@{-1}' ;;
            *:-*) options="$options$word " ;;
            *) set -- "$@" "$word" ;;
        esac
    done

    if [ "$verb" = pull ]; then
        real_git fetch --quiet "$@" || return
        set -- FETCH_HEAD
        case "$options$(real_git config pull.rebase)" in
            *' --no-rebase '* | *' --ff-only '*) verb=merge ;;
            *' --rebase'* | *' -r '* | *' true' | *' merges') verb=rebase ;;
            *) verb=merge ;;
        esac
    fi
    case $options in *' --autostash '* | *' --hard '* | *' -f '* | *' --force '*) changed_between HEAD ;; esac
    case $verb in
        switch | checkout)
            [ $# = 1 ] || return
            # A branch that only a remote has is named without it.
            changed_between HEAD "$1" || changed_between HEAD "$(real_git rev-parse --remotes="*/$1" | head -n 1)"
            ;;
        merge) for commit in "${@:-@{u\}}"; do changed_between "HEAD...$commit"; done ;;
        rebase)
            # It has nothing to do on top of an ancestor. Otherwise, it checks out its base first.
            case $options in *' -i '* | *' --interactive '* | *' --onto '*) ;; *)
                [ $# -lt 2 ] && real_git merge-base --is-ancestor "${1:-@{u\}}" HEAD && return ;;
            esac
            for commit in "${@:-@{u\}}"; do changed_between HEAD "$commit"; done
            ;;
        reset) case $options in *' --hard '* | *' --keep '* | *' --merge '*) changed_between HEAD "${1:-HEAD}" ;; esac ;;
        cherry-pick | revert) guarded_git log --no-walk --no-renames --format= --name-only "$@" ;;
        stash)
            case $1 in
                pop | apply)
                    case ${2:-0} in *[!0-9]*) stash=$2 ;; *) stash="stash@{${2:-0}}" ;; esac
                    changed_between "$stash^" "$stash"
                    guarded_git log --no-walk --format= --name-only "$stash^3"
                    ;;
                '' | push | save)
                    [ "$1" = push ] && [ $# -gt 1 ] && return
                    changed_between HEAD
                    case $options in *' -u '* | *' --include-untracked '*) guarded_git ls-files -o --exclude-standard ;; esac
                    ;;
            esac
            ;;
    esac
}

names=$(guarded_changes "$@" 2>/dev/null </dev/null)
if [ "$names" ]; then
    echo "error: git would change files that the sandbox guards, so it was not run:" >&2
    printf '%s\n' "$names" | sort -u | head -n 20 >&2
    exit 1
fi
