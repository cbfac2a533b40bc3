! Times one emulator for benchmarks/native.py: native WEIGHTS ROWS_FILE ROWS BITS
! Prints the CPU seconds of a call in real64 and in real32, each the median of several rounds, and the vectors' width.
program native
  use, intrinsic :: iso_fortran_env, only: real32, real64
  use emulators
  implicit none
  integer, parameter :: rounds = 7
  type(emulator) :: model
  character(4096) :: argument
  real(real64), allocatable :: x(:, :), mean(:, :), sd(:, :)
  real(real32), allocatable :: x32(:, :), mean32(:, :), sd32(:, :)
  integer :: status, rows, bits, used, unit

  call get_command_argument(1, argument)
  call model%load(argument, status)
  if (status < 0) error stop "cannot load the weights"
  call get_command_argument(3, argument)
  read (argument, *) rows
  call get_command_argument(4, argument)
  read (argument, *) bits
  call model%limit_vectors(bits, used)
  allocate (x(rows, model%input_count()), mean(rows, model%column_count()), source=0.0_real64)
  call get_command_argument(2, argument)
  open (newunit=unit, file=argument, access="stream", action="read")
  read (unit) x
  sd = mean
  x32 = real(x, real32)
  mean32 = real(mean, real32)
  sd32 = mean32
  print *, median_seconds(.false.), median_seconds(.true.), used

contains

  real(real64) function median_seconds(narrow)
    logical, intent(in) :: narrow
    real(real64) :: times(rounds)
    integer :: calls, i
    calls = 1
    do while (seconds(narrow, calls) < 0.02)
      calls = 2 * calls
    end do
    times = [(seconds(narrow, calls) / calls, i = 1, rounds)]
    do i = 1, (rounds - 1) / 2
      times(minloc(times, 1)) = huge(times)
    end do
    median_seconds = minval(times)
  end function

  real(real64) function seconds(narrow, calls)
    logical, intent(in) :: narrow
    integer, intent(in) :: calls
    real(real64) :: start
    integer :: i
    call cpu_time(start)
    do i = 1, calls
      if (narrow) then
        call model%predict(x32, mean32, sd32, status)
      else
        call model%predict(x, mean, sd, status)
      end if
    end do
    call cpu_time(seconds)
    seconds = seconds - start
    if (status < 0) error stop "cannot predict"
  end function

end program
