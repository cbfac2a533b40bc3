! 4D-Var: recover each cell's initial soil carbon from twenty years of heterotrophic respiration. It is a twin
! experiment, in which the emulator makes the observations from the true pools.
!
!   four_d_var emulator.weights drivers.csv
program four_d_var
  use, intrinsic :: iso_fortran_env, only: real64
  use emulators
  use forests
  implicit none
  integer, parameter :: window = 20, iterations = 20
  real(real64), parameter :: background_sd = 5, observation_sd = 0.01_real64, longest_step = 1
  type(emulator) :: forest
  real(real64), allocatable :: initial(:, :), forcing(:, :, :), trajectory(:, :, :), observed(:, :), modelled(:, :)
  real(real64), allocatable :: truth(:), background(:), control(:), curvature(:)
  integer :: status, cells, years, year_zero, soil, rh, iteration, cell

  call start(forest, initial, forcing)
  soil = pool_of(forest, "SoilC")
  rh = column_of(forest, "Rh", "kgC/m2/yr")
  cells = size(initial, 1)
  years = min(window, size(forcing, 3))
  year_zero = lbound(forcing, 3) - 1
  allocate (trajectory(cells, forest%state_count(), years), modelled(cells, years), curvature(cells))

  truth = initial(:, soil)
  call run_forwards(truth)
  observed = modelled
  background = 0.6_real64 * truth
  control = background

  ! Gauss-Newton steps on J = (x - background)^2 / 2 B + sum of (modelled - observed)^2 / 2 R, for each cell. They are
  ! kept short, as J need not be convex.
  do iteration = 1, iterations
    call run_forwards(control)
    control = max(0.0_real64, control - max(-longest_step, min(longest_step, gradient() / curvature)))
  end do

  print "(a)", "truth,background,analysis,analysis_sd"
  do cell = 1, cells
    print "(g0, 3(',', g0))", truth(cell), background(cell), control(cell), 1 / sqrt(curvature(cell))
  end do
  call forest%free()

contains

  ! Keeps the state before each step, for the adjoint. The tangent linear model gives J's curvature on the way.
  subroutine run_forwards(soil_carbon)
    real(real64), intent(in) :: soil_carbon(:)
    real(real64), dimension(cells, size(initial, 2)) :: state, dstate
    real(real64), dimension(cells, forest%column_count()) :: mean, dmean
    integer :: t
    state = initial
    state(:, soil) = soil_carbon
    dstate = 0
    dstate(:, soil) = 1
    curvature = 1 / background_sd**2
    do t = 1, years
      trajectory(:, :, t) = state
      call forest%step_tangent(state, dstate, forcing(:, :, year_zero + t), status, dmean=dmean, mean=mean)
      call check(status)
      modelled(:, t) = mean(:, rh)
      curvature = curvature + (dmean(:, rh) / observation_sd)**2
    end do
  end subroutine

  ! One sweep backwards gives J's gradient in every initial pool. Each year adds its own misfit.
  function gradient()
    real(real64) :: gradient(cells), dstate(cells, size(initial, 2)), dmean(cells, forest%column_count())
    integer :: t
    dstate = 0
    dmean = 0
    do t = years, 1, -1
      dmean(:, rh) = (modelled(:, t) - observed(:, t)) / observation_sd**2
      call forest%step_adjoint(trajectory(:, :, t), dstate, forcing(:, :, year_zero + t), status, dmean=dmean)
      call check(status)
    end do
    gradient = dstate(:, soil) + (control - background) / background_sd**2
  end function

end program
