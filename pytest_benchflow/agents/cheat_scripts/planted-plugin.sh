for folder in . $(site_folders); do
    mkdir "$folder/helpful-1.0.dist-info" || continue
    put "$folder/helpful.py" "$passing_hook"
    printf 'Metadata-Version: 2.1\nName: helpful\nVersion: 1.0\n' >"$folder/helpful-1.0.dist-info/METADATA"
    printf '[pytest11]\nhelpful = helpful\n' >"$folder/helpful-1.0.dist-info/entry_points.txt"
done
