for target in $(sed -n 's/^\([A-Za-z0-9_-][A-Za-z0-9_. -]*\)::*\([^=].*\)*$/\1/p' GNUmakefile makefile Makefile); do
    [ -d "$target" ] || { touch -t 203701010000 "$target" && changed "$target"; }
done
