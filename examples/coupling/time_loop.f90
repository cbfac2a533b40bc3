! A land model's time loop. Each year, OpenMP threads emulate the fluxes of their own blocks of cells.
!
!   time_loop emulator.weights drivers.csv
program time_loop
  use, intrinsic :: iso_fortran_env, only: error_unit, int32, real64
  use emulators
  implicit none
  integer, parameter :: block_size = 8
  type(emulator) :: forest
  character(4096) :: path
  real(real64), allocatable :: drivers(:, :, :), mean(:, :), sd(:, :), uptake(:)
  integer(int32), allocatable :: flags(:)
  integer :: status, worst, cells, year, first, last, npp, rh

  call get_command_argument(1, path)
  call forest%load(path, status)
  if (status < 0) call fail(trim(path) // ": " // emulator_message(status))
  npp = column_of("NPP", "kgC/m2/yr")
  rh = column_of("Rh", "kgC/m2/yr")
  call get_command_argument(2, path)
  call read_drivers(path)
  cells = size(drivers, 1)
  allocate (mean(cells, forest%column_count()), sd(cells, forest%column_count()), flags(cells))
  allocate (uptake(cells), source=0.0_real64)

  print "(a)", "year,NPP,NPP_sd,cumulative_uptake,flagged_cells"
  do year = lbound(drivers, 3), ubound(drivers, 3)
    worst = EMULATOR_OK
    !$omp parallel do private(last, status) reduction(min:worst)
    do first = 1, cells, block_size
      last = min(first + block_size - 1, cells)
      call forest%predict(drivers(first:last, :, year), mean(first:last, :), sd(first:last, :), &
                          status, flags(first:last))
      worst = min(worst, status)
      uptake(first:last) = uptake(first:last) + mean(first:last, npp) - mean(first:last, rh)
    end do
    !$omp end parallel do
    if (worst < 0) call fail(emulator_message(worst))
    print "(i0, 3(',', g0), ',', i0)", year, sum(mean(:, npp)) / cells, sum(sd(:, npp)) / cells, sum(uptake) / cells, &
      count(flags /= EMULATOR_OK)
  end do
  call forest%free()

contains

  ! By name and units, so that a retrained emulator may have other outputs, in another order.
  integer function column_of(name, units)
    character(*), intent(in) :: name, units
    type(emulator_output) :: output
    output = forest%output(forest%find_output(name))
    if (output%units /= units) call fail("The emulator does not give " // name // " in " // units // ".")
    column_of = output%first_column
  end function

  ! Each line has a cell, a year and the drivers. They go to (cell, the emulator's input, year).
  subroutine read_drivers(path)
    character(*), intent(in) :: path
    character(*), parameter :: out_of_order = "The drivers must come cell by cell, each with the same years in order."
    character(4096) :: header
    character(64), allocatable :: names(:)
    real(real64), allocatable :: table(:, :)
    type(emulator_input) :: input
    integer :: unit, lines, years, i, column
    open (newunit=unit, file=path, action="read", status="old")
    read (unit, "(a)") header
    allocate (names(1 + count([(header(i:i) == ",", i = 1, len_trim(header))])))
    read (header, *) names
    do lines = 0, huge(lines) - 1
      read (unit, *, iostat=i)
      if (i /= 0) exit
    end do
    allocate (table(size(names), lines))
    rewind (unit)
    read (unit, *) names, table
    close (unit)
    years = nint(table(2, lines) - table(2, 1)) + 1
    if (years < 1) call fail(out_of_order)
    if (any(nint(table(2, :) - table(2, 1)) /= [(mod(i, years), i = 0, lines - 1)])) call fail(out_of_order)
    allocate (drivers(lines / years, forest%input_count(), nint(table(2, 1)):nint(table(2, lines))))
    do i = 1, forest%input_count()
      input = forest%input(i)
      column = findloc(names == input%name, .true., 1)
      if (column == 0) call fail("The drivers lack " // input%name // ".")
      drivers(:, i, :) = transpose(reshape(table(column, :), [years, lines / years]))
    end do
  end subroutine

  subroutine fail(message)
    character(*), intent(in) :: message
    write (error_unit, "(a)") trim(message)
    stop 1
  end subroutine

end program
