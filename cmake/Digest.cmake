# Run with -P. Writes OUTPUT, a string literal with one digest of the files in INPUTS.
set(digests "")
foreach(path IN LISTS INPUTS)
  file(SHA256 "${path}" digest)
  string(APPEND digests "${digest}")
endforeach()
string(SHA256 digest "${digests}")
string(SUBSTRING "${digest}" 0 32 digest)
file(WRITE "${OUTPUT}" "\"${digest}\"\n")
