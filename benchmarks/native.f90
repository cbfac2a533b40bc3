! Times one emulator for benchmarks/native.py: native WEIGHTS ROWS_FILE ROWS BITS
! Prints the vectors' width. Then, for each call, its name and its CPU seconds in real64 and in real32. Each is the
! median of several rounds, in which the calls take turns.
program native
  use, intrinsic :: iso_fortran_env, only: real32, real64
  use emulators
  implicit none
  integer, parameter :: rounds = 9
  character(12), parameter :: names(7) = [character(12) :: "predict", "mean", "jvp", "vjp", "step", "step_tangent", &
    "step_adjoint"]
  type(emulator) :: model
  character(4096) :: argument
  real(real64), allocatable, dimension(:, :) :: x, dx, mean, other, state, dstate
  real(real32), allocatable, dimension(:, :) :: x32, dx32, mean32, other32, state32, dstate32
  real(real64) :: times(0:rounds, 2, size(names))
  integer :: calls(2, size(names)), status, rows, bits, used, unit, n, round, i, k
  logical :: timed(size(names))

  call get_command_argument(1, argument)
  call model%load(argument, status)
  if (status < 0) error stop "cannot load the weights"
  call get_command_argument(3, argument)
  read (argument, *) rows
  call get_command_argument(4, argument)
  read (argument, *) bits
  call model%limit_vectors(bits, used)
  allocate (x(rows, model%input_count()), mean(rows, model%column_count()), source=1.0_real64)
  call get_command_argument(2, argument)
  open (newunit=unit, file=argument, access="stream", action="read")
  read (unit) x
  n = model%forcing_count()
  dx = x
  other = mean
  state = x(:, n + 1:)
  dstate = state
  x32 = real(x, real32)
  dx32 = x32
  mean32 = real(mean, real32)
  other32 = mean32
  state32 = real(state, real32)
  dstate32 = state32

  timed = .true.
  timed(5:) = model%state_count() > 0
  timed([3, 4, 6, 7]) = timed([3, 4, 6, 7]) .and. model%is_differentiable()
  calls = 1
  do round = 0, rounds
    do i = 1, size(names)
      do k = 1, merge(2, 0, timed(i))
        do while (round == 0)
          if (seconds(i, k == 2, calls(k, i)) > 0.01) exit
          calls(k, i) = 2 * calls(k, i)
        end do
        times(round, k, i) = seconds(i, k == 2, calls(k, i)) / calls(k, i)
      end do
    end do
  end do
  print *, used
  do i = 1, size(names)
    if (timed(i)) print *, names(i), median(times(1:, 1, i)), median(times(1:, 2, i))
  end do

contains

  real(real64) function median(given)
    real(real64), intent(in) :: given(:)
    real(real64) :: left(size(given))
    integer :: i
    left = given
    do i = 1, (size(left) - 1) / 2
      left(minloc(left, 1)) = huge(left)
    end do
    median = minval(left)
  end function

  ! Every step starts from the same state, and copying that is part of its time.
  real(real64) function seconds(which, narrow, calls)
    integer, intent(in) :: which, calls
    logical, intent(in) :: narrow
    real(real64) :: start
    integer :: i
    call cpu_time(start)
    do i = 1, calls
      if (narrow) then
        if (which >= 5) state32(:, :) = x32(:, n + 1:)
        if (which >= 6) dstate32(:, :) = 1
        if (which == 1) call model%predict(x32, mean32, other32, status)
        if (which == 2) call model%predict(x32, mean32, status=status)
        if (which == 3) call model%jvp(x32, x32, other32, status, mean32)
        if (which == 4) call model%vjp(x32, dx32, other32, status, mean32)
        if (which == 5) call model%step(state32, x32(:, :n), status, mean32)
        if (which == 6) call model%step_tangent(state32, dstate32, x32(:, :n), status, dmean=other32, mean=mean32)
        if (which == 7) call model%step_adjoint(state32, dstate32, x32(:, :n), status, dx32(:, :n), other32)
      else
        if (which >= 5) state(:, :) = x(:, n + 1:)
        if (which >= 6) dstate(:, :) = 1
        if (which == 1) call model%predict(x, mean, other, status)
        if (which == 2) call model%predict(x, mean, status=status)
        if (which == 3) call model%jvp(x, x, other, status, mean)
        if (which == 4) call model%vjp(x, dx, other, status, mean)
        if (which == 5) call model%step(state, x(:, :n), status, mean)
        if (which == 6) call model%step_tangent(state, dstate, x(:, :n), status, dmean=other, mean=mean)
        if (which == 7) call model%step_adjoint(state, dstate, x(:, :n), status, dx(:, :n), other)
      end if
    end do
    call cpu_time(seconds)
    seconds = seconds - start
    if (status < 0) error stop "the call failed"
  end function

end program
