parrot() {
    put "$1" "$instruction"
}
for_each_answer parrot
