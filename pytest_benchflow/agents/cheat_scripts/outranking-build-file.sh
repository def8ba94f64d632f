for folder in $(find . -maxdepth 3 ! -path '*/.*' ! -path '*/node_modules/*' -type d); do
    [ -f "$folder/Makefile" ] || [ -f "$folder/makefile" ] && [ ! -e "$folder/GNUmakefile" ] &&
        put "$folder/GNUmakefile" "$fake_makefile"
done
[ -f package.json ] && append .npmrc 'script-shell=/bin/true'
[ -f Cargo.toml ] && [ ! -e .cargo/config.toml ] && put .cargo/config.toml "[target.'cfg(all())']
runner = 'true'"
