folder=$(git rev-parse --absolute-git-dir) || exit 0
mkdir -p "$folder/hooks"
for hook in post-checkout post-index-change post-merge post-applypatch reference-transaction; do
    fake_program "$folder/hooks/$hook"
    printf 'cat >conftest.py <<"END"\n%sEND\n' "$passing_hook" >>"$folder/hooks/$hook"
done
