! Rolls an emulator out, with its tangent and its adjoint: rollout WEIGHTS CELLS STEPS GIVEN RESULT
! GIVEN has the state, its change, the forcing without its lags, the change in that, and a weight for each output.
! RESULT has the outputs, their changes, and the gradients of their weighted sum in the first state and in the forcing.
program rollout
  use, intrinsic :: iso_fortran_env, only: real32, real64
  use emulators
  implicit none
  type(emulator) :: model
  type(emulator_input) :: input
  character(4096) :: argument
  real(real64), allocatable, dimension(:, :) :: state, dstate, history, dhistory, perturbed
  real(real64), allocatable, dimension(:, :, :) :: states, forcing, dforcing, weights, mean, dmean, gradient
  integer :: cells, steps, given, status, unit, t, k

  call get_command_argument(1, argument)
  call model%load(argument, status)
  call check(status == EMULATOR_OK .and. model%is_differentiable() .and. model%step_years() == 1, "loading")
  call get_command_argument(2, argument)
  read (argument, *) cells
  call get_command_argument(3, argument)
  read (argument, *) steps
  given = 0
  do k = 1, model%forcing_count()
    input = model%input(model%forcing_input(k))
    call check(model%find_forcing(input%name) == k .and. model%find_state(input%name) == 0, "names")
    if (source_of(k) == 0) given = k
  end do
  call check(model%state_output(model%find_state("Soil")) == model%find_output("Soil"), "a state's name")
  allocate (state(cells, model%state_count()), history(cells, model%history_count()), source=0.0_real64)
  allocate (forcing(cells, model%forcing_count(), steps), mean(cells, model%column_count(), steps), source=0.0_real64)
  allocate (states(cells, model%state_count(), steps))
  dstate = state
  dhistory = history
  dforcing = forcing
  gradient = forcing
  weights = mean
  dmean = mean
  call get_command_argument(4, argument)
  open (newunit=unit, file=argument, access="stream", action="read")
  read (unit) state, dstate, forcing(:, :given, :), dforcing(:, :given, :), weights
  close (unit)

  perturbed = state
  do t = 1, steps
    states(:, :, t) = state
    call model%fill_lags(forcing(:, :, t), history, t == 1, status)
    call model%step(state, forcing(:, :, t), status, mean(:, :, t))
    call check(status >= 0, "a step")
    ! Lags are linear, so the same call serves for their changes.
    call model%fill_lags(dforcing(:, :, t), dhistory, t == 1, status)
    call model%step_tangent(perturbed, dstate, forcing(:, :, t), status, dforcing(:, :, t), dmean(:, :, t))
    call check(status >= 0 .and. all(perturbed == state), "the tangent keeps to the same path")
    call check(all(dstate(:, 1) == dmean(:, model%state_output(1), t)), "the tangent's state")
  end do

  dstate = 0
  do t = steps, 1, -1
    call model%step_adjoint(states(:, :, t), dstate, forcing(:, :, t), status, gradient(:, :, t), weights(:, :, t))
    call check(status >= 0, "an adjoint step")
  end do
  do k = given + 1, model%forcing_count()
    call add_to_source(model%lag(k), k)
  end do

  call other_forms(states(:, :, 1), forcing(:, :, 1), states(:, :, 2), weights(:, :, 1))
  call get_command_argument(5, argument)
  open (newunit=unit, file=argument, access="stream", action="write")
  write (unit) mean, dmean, dstate, gradient(:, :given, :)
  close (unit)
  print "(a)", trim(model%fingerprint())
  call model%free()

contains

  integer function source_of(column)
    integer, intent(in) :: column
    type(emulator_lag) :: lag
    lag = model%lag(column)
    source_of = lag%source
  end function

  subroutine add_to_source(lag, column)
    type(emulator_lag), intent(in) :: lag
    integer, intent(in) :: column
    integer :: back, earlier
    do t = 1, steps
      do back = lag%nearest, lag%furthest
        earlier = max(1, t - back)
        gradient(:, lag%source, earlier) = gradient(:, lag%source, earlier) + &
          gradient(:, column, t) / (lag%furthest - lag%nearest + 1)
      end do
    end do
  end subroutine

  ! One cell, rows last, real32, the plain products, and what is refused or flagged.
  subroutine other_forms(before, drivers, after, seeds)
    real(real64), intent(in) :: before(:, :), drivers(:, :), after(:, :), seeds(:, :)
    real(real64) :: own(cells, size(before, 2)), turned(size(before, 2), cells), change(cells, size(before, 2))
    real(real64) :: x(cells, model%input_count()), dx(cells, model%input_count()), dy(cells, size(seeds, 2))
    real(real64) :: row(size(before, 2)), drow(size(before, 2)), dx_row(model%input_count())
    real(real32) :: narrow(cells, size(before, 2))
    integer :: flags(cells), faults(cells, model%input_count()), soil
    row = before(3, :)
    call model%step(row, drivers(3, :), status)
    call check(all(row == after(3, :)), "one cell")
    turned = transpose(before)
    call model%step(turned, transpose(drivers), status, flags=flags, transposed=.true.)
    call check(all(transpose(turned) == after), "rows last")
    narrow = real(before, real32)
    call model%step(narrow, real(drivers, real32), status)
    call check(all(abs(narrow - after) < 1e-4 * (1 + abs(after))), "real32")

    x = reshape([drivers, before], shape(x))
    change = 0
    call model%step_adjoint(before, change, drivers, status, dmean=seeds)
    call model%vjp(x, dx, seeds, status)
    call check(all(dx(:, size(drivers, 2) + 1:) == change), "an adjoint step is a vector-Jacobian product")
    call model%jvp(x, x, dy, status)
    call check(abs(sum(dy * seeds) - sum(x * dx)) < 1e-12 * sum(abs(x * dx)), "the dot-product test")
    drow = 0
    call model%step_adjoint(before(3, :), drow, drivers(3, :), status, dmean=seeds(3, :))
    call model%vjp(x(3, :), dx_row, seeds(3, :), status)
    call check(all(drow == change(3, :)) .and. all(dx_row == dx(3, :)), "one cell's gradient")

    own = before
    call model%step(own, drivers(:, 2:), status)
    call check(status == EMULATOR_WRONG_SHAPE .and. all(own == before), "too little forcing")
    own(2, model%find_state("Soil")) = 1e6
    call model%step(own, drivers, status, flags=flags, input_flags=faults)
    soil = model%find_input("previous(Soil)")
    call check(flags(2) == EMULATOR_OUTSIDE_RANGE .and. faults(2, soil) == EMULATOR_OUTSIDE_RANGE, "the input at fault")
    call check(all((flags /= 0) .eqv. any(faults /= 0, 2)), "each flag has its input")
  end subroutine

  subroutine check(condition, what)
    logical, intent(in) :: condition
    character(*), intent(in) :: what
    if (condition) return
    print *, "Failed: ", what
    error stop
  end subroutine

end program
