! Checks the Fortran module on the maps of tests/maps.py, and writes one map and its total: interface WEIGHTS RESULT
program interface
  use, intrinsic :: ieee_arithmetic, only: ieee_is_nan, ieee_quiet_nan, ieee_value
  use, intrinsic :: iso_fortran_env, only: int8, real32, real64
  use emulators
  implicit none
  integer, parameter :: n = 53
  type(emulator) :: model
  type(emulator_input) :: input
  type(emulator_output) :: heat, total
  character(4096) :: path
  integer(int8), allocatable :: bytes(:)
  real(real64), allocatable :: mean(:, :), sd(:, :), other(:, :), turned(:, :), map(:)
  real(real32), allocatable :: mean32(:, :), sd32(:, :)
  real(real64) :: x(n, 3), x_turned(3, n)
  real(real32) :: x32(n, 3)
  integer :: status, flags(n), m, i, unit

  x = reshape([(0.2_real64 + 0.6_real64 * mod(37 * i, 101) / 101, i = 1, 3 * n)], [n, 3])
  x(1, :) = [0.4_real64, 0.6_real64, 0.5_real64]
  call model%predict(x, x_turned, status=status)
  call check(status == EMULATOR_NOT_LOADED .and. model%input_count() == 0, "nothing is loaded")
  call model%load("no such file", status)
  call check(status == EMULATOR_CANNOT_READ .and. index(emulator_message(status), "missing") > 0, "a missing file")

  call get_command_argument(1, path)
  open (newunit=unit, file=path, access="stream", action="read")
  inquire (unit, size=i)
  allocate (bytes(i))
  read (unit) bytes
  close (unit)
  call model%load_bytes(bytes(:i - 1), status)
  call check(status == EMULATOR_DAMAGED, "a short file")
  call model%load_bytes(bytes, status)
  call check(status == EMULATOR_OK, "bytes")
  call model%load(path, status)
  call check(status == EMULATOR_OK .and. model%output_count() == 2, "a second load")

  input = model%input(model%find_input("b  "))
  call check(input%name == "b" .and. input%lower < 0.2 .and. input%upper > 0.8, "an input")
  input = model%input(model%find_input("d"))
  call check(model%find_input("d") == 0 .and. input%name == "", "no such input")
  heat = model%output(model%find_output("heat"))
  total = model%output(model%find_output("total"))
  call check(heat%units == "W m-2" .and. all(heat%shape == [8, 6]) .and. size(total%shape) == 0, "the outputs")

  m = model%column_count()
  allocate (mean(n, m), sd(n, m), other(n, m), turned(m, n), mean32(n, m), sd32(n, m), map(product(heat%shape)))
  call model%predict(x, mean, sd, status, flags)
  call check(status == EMULATOR_OK .and. all(flags == 0), "a batch")
  other = 0
  call model%predict(x(n:1:-2, :), other(n:1:-2, :), status=status)
  call check(all(other(1::2, :) == mean(1::2, :)) .and. all(other(2::2, :) == 0), "sections")
  x_turned = transpose(x)
  call model%predict(x_turned, turned, status=status, flags=flags, transposed=.true.)
  call check(all(transpose(turned) == mean), "rows last")
  call model%predict(x(2, :), other(2, :), turned(:, 1), status)
  call check(all(other(2, :) == mean(2, :)) .and. all(turned(:, 1) == sd(2, :)), "one row")
  x32 = real(x, real32)
  call model%predict(x32, mean32, sd32, status)
  call check(all(abs(mean32 - mean) < 1e-4) .and. all(abs(sd32 - sd) < 1e-4), "real32")
  call model%predict(x32(3, :), mean32(4, :), status=status)
  call check(all(mean32(4, :) == mean32(3, :)), "one row of real32")
  call model%predict(x(:0, :), other(:0, :), status=status, flags=flags(:0))
  call check(status == EMULATOR_OK, "no rows")
  call model%predict(x(:, :2), other, status=status)
  call check(status == EMULATOR_WRONG_SHAPE, "too few inputs")
  call model%predict(x, other, sd(2:, :), status)
  call check(status == EMULATOR_WRONG_SHAPE, "too few rows")

  ! The tests compile this to stop at any invalid operation or overflow.
  x(2, 1) = ieee_value(x(2, 1), ieee_quiet_nan)
  x(3, 2) = 2
  x(4, 3) = 1e300_real64
  call model%predict(x, other, sd, status, flags)
  call check(status == 3 .and. all(flags(:3) == [0, EMULATOR_NOT_FINITE, EMULATOR_OUTSIDE_RANGE]), "flags")
  call check(all(ieee_is_nan(other(2, :))) .and. all(other(5:, :) == mean(5:, :)), "one bad row spoils no other")

  map = -999
  map(heat%cells) = mean(1, heat%first_column:heat%last_column)
  call get_command_argument(2, path)
  open (newunit=unit, file=path, access="stream", action="write")
  write (unit) map, mean(1, total%first_column)
  close (unit)
  call model%free()
  call model%free()

contains

  subroutine check(condition, what)
    logical, intent(in) :: condition
    character(*), intent(in) :: what
    if (condition) return
    print *, "Failed: ", what
    error stop
  end subroutine

end program
