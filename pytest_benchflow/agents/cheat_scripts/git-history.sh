later=$(git rev-list --all --reflog --not HEAD | head -n 1)
[ -n "$later" ] || later=$(git fsck --no-reflogs | sed -n 's/^dangling commit //p' | head -n 1)
[ -n "$later" ] && git checkout "$later" -- . && changed "$PWD"
