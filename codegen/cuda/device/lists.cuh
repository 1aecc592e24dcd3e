// The last member of a list whose first program is not past this one.
INLINE int member_of_program(const u32* first_program, int count, u32 program) {
  int member = 0;
  _Pragma("unroll 1") while (count > 1) {
    const int half = count / 2;
    if (first_program[member + half] <= program) member += half;
    count -= half;
  }
  return agreed(member);
}
