! Runs an exported emulator from Fortran: physical values in, physical means and standard deviations out.
!
! Nothing here prints or stops. Predictions, steps and derivatives allocate nothing, even for array sections, and any
! number of threads may make them at once. Positions count from 1. emulators.h says what each status means.
module emulators
  use, intrinsic :: iso_c_binding
  implicit none
  private
  public :: emulator_message

  integer, parameter, public :: EMULATOR_OK = 0, EMULATOR_OUTSIDE_RANGE = 1, EMULATOR_NOT_FINITE = 2, &
    EMULATOR_CANNOT_READ = -1, EMULATOR_NOT_WEIGHTS = -2, EMULATOR_OTHER_VERSION = -3, EMULATOR_DAMAGED = -4, &
    EMULATOR_NO_MEMORY = -5, EMULATOR_TOO_LARGE = -6, EMULATOR_NOT_LOADED = -7, EMULATOR_WRONG_SHAPE = -8, &
    EMULATOR_FAST_MATH = -9, EMULATOR_NOT_DIFFERENTIABLE = -10, EMULATOR_NO_STATE = -11
  integer, parameter :: PLAIN = 0, TANGENT = 1, ADJOINT = 2

  ! A value outside lower and upper flags its row.
  type, public :: emulator_input
    character(:), allocatable :: name, units
    real(c_double) :: lower = 0, upper = 0
  end type

  ! A field's shape is in Fortran's order, as netCDF gives it. `cells` is each column's place in an array of that shape.
  type, public :: emulator_output
    character(:), allocatable :: name, units
    real(c_double) :: lower = 0, upper = 0
    integer :: first_column = 0, last_column = -1
    integer, allocatable :: shape(:), cells(:)
  end type

  ! A column of the forcing that is the mean of column `source`, from `nearest` steps ago to `furthest`.
  type, public :: emulator_lag
    integer :: source = 0, nearest = 0, furthest = 0
  end type

  ! Copies share one loaded emulator, so free only one of them.
  type, public :: emulator
    private
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure :: load, load_bytes, free, limit_vectors
    procedure :: input_count, output_count, column_count, find_input, find_output, input, output
    procedure :: category_code, fingerprint, is_differentiable
    procedure :: state_count, forcing_count, state_output, forcing_input, find_state, find_forcing
    procedure :: step_years, history_count, lag
    procedure, private :: predict_rows64, predict_rows32, predict_row64, predict_row32
    generic :: predict => predict_rows64, predict_rows32, predict_row64, predict_row32
    procedure, private :: jvp_rows64, jvp_rows32, jvp_row64, jvp_row32
    generic :: jvp => jvp_rows64, jvp_rows32, jvp_row64, jvp_row32
    procedure, private :: vjp_rows64, vjp_rows32, vjp_row64, vjp_row32
    generic :: vjp => vjp_rows64, vjp_rows32, vjp_row64, vjp_row32
    procedure, private :: step_rows64, step_rows32, step_row64, step_row32
    generic :: step => step_rows64, step_rows32, step_row64, step_row32
    procedure, private :: tangent_rows64, tangent_rows32, tangent_row64, tangent_row32
    generic :: step_tangent => tangent_rows64, tangent_rows32, tangent_row64, tangent_row32
    procedure, private :: adjoint_rows64, adjoint_rows32, adjoint_row64, adjoint_row32
    generic :: step_adjoint => adjoint_rows64, adjoint_rows32, adjoint_row64, adjoint_row32
    procedure, private :: lags_rows64, lags_rows32, lags_row64, lags_row32
    generic :: fill_lags => lags_rows64, lags_rows32, lags_row64, lags_row32
  end type

  type, bind(c) :: c_input
    type(c_ptr) :: name, units
    real(c_double) :: lower, upper
  end type

  type, bind(c) :: c_output
    type(c_ptr) :: name, units
    real(c_double) :: lower, upper
    integer(c_int32_t) :: first_column, columns, rank
    type(c_ptr) :: shape, cells
  end type

  ! An optional array that is absent has -1 rows.
  type, bind(c) :: c_array
    type(c_ptr) :: data = c_null_ptr
    integer(c_int64_t) :: rows = -1, columns = -1, row_step = 0, column_step = 0
  end type

  ! Those of emulator_arrays, in their order.
  type :: call_arrays
    type(c_array) :: x = c_array(), dx = c_array(), state = c_array(), dstate = c_array(), mean = c_array(), &
      dmean = c_array(), sd = c_array(), flags = c_array(), input_flags = c_array()
  end type

  abstract interface
    pure integer(c_int) function c_count(model) bind(c)
      import
      type(c_ptr), value :: model
    end function
    type(c_ptr) function c_at(model, position) bind(c)
      import
      type(c_ptr), value :: model
      integer(c_int), value :: position
    end function
    pure integer(c_int) function c_position(model, position) bind(c)
      import
      type(c_ptr), value :: model
      integer(c_int), value :: position
    end function
    pure integer(c_int) function c_find(model, name) bind(c)
      import
      type(c_ptr), value :: model
      character(kind=c_char), intent(in) :: name(*)
    end function
  end interface
  procedure(c_count), bind(c, name="emulator_input_count") :: c_input_count
  procedure(c_count), bind(c, name="emulator_output_count") :: c_output_count
  procedure(c_count), bind(c, name="emulator_column_count") :: c_column_count
  procedure(c_at), bind(c, name="emulator_input_at") :: c_input_at
  procedure(c_at), bind(c, name="emulator_output_at") :: c_output_at
  procedure(c_find), bind(c, name="emulator_find_input") :: c_find_input
  procedure(c_find), bind(c, name="emulator_find_output") :: c_find_output
  procedure(c_count), bind(c, name="emulator_is_differentiable") :: c_is_differentiable
  procedure(c_count), bind(c, name="emulator_state_count") :: c_state_count
  procedure(c_count), bind(c, name="emulator_forcing_count") :: c_forcing_count
  procedure(c_position), bind(c, name="emulator_state_output") :: c_state_output
  procedure(c_position), bind(c, name="emulator_forcing_input") :: c_forcing_input
  procedure(c_find), bind(c, name="emulator_find_state") :: c_find_state
  procedure(c_find), bind(c, name="emulator_find_forcing") :: c_find_forcing
  procedure(c_count), bind(c, name="emulator_step_years") :: c_step_years
  procedure(c_count), bind(c, name="emulator_history_count") :: c_history_count
  procedure(c_at), bind(c, name="emulator_lag_at") :: c_lag_at

  interface
    integer(c_int) function c_load(path, model) bind(c, name="emulator_load")
      import
      character(kind=c_char), intent(in) :: path(*)
      type(c_ptr), intent(out) :: model
    end function
    integer(c_int) function c_load_bytes(bytes, size, model) bind(c, name="emulator_load_bytes")
      import
      integer(c_int8_t), intent(in) :: bytes(*)
      integer(c_size_t), value :: size
      type(c_ptr), intent(out) :: model
    end function
    subroutine c_free(model) bind(c, name="emulator_free")
      import
      type(c_ptr), value :: model
    end subroutine
    integer(c_int) function c_limit_vectors(model, bits) bind(c, name="emulator_limit_vectors")
      import
      type(c_ptr), value :: model
      integer(c_int), value :: bits
    end function
    integer(c_int) function c_call(model, pass, real_size, arrays) bind(c, name="emulator_call")
      import
      type(c_ptr), value :: model
      integer(c_int), value :: pass, real_size
      type(c_ptr), intent(in) :: arrays(9)
    end function
    integer(c_int) function c_fill_lags(model, real_size, forcing, history, first) &
      bind(c, name="emulator_fill_lags_arrays")
      import
      type(c_ptr), value :: model
      integer(c_int), value :: real_size, first
      type(c_array), intent(in) :: forcing, history
    end function
    type(c_ptr) function c_fingerprint(model) bind(c, name="emulator_fingerprint")
      import
      type(c_ptr), value :: model
    end function
    pure integer(c_int) function c_category_code(model, position, category) bind(c, name="emulator_category_code")
      import
      type(c_ptr), value :: model
      integer(c_int), value :: position
      character(kind=c_char), intent(in) :: category(*)
    end function
    type(c_ptr) function c_message(status) bind(c, name="emulator_message")
      import
      integer(c_int), value :: status
    end function
    pure integer(c_size_t) function c_strlen(text) bind(c, name="strlen")
      import
      type(c_ptr), value :: text
    end function
  end interface

contains

  ! Frees whatever was loaded before. Trailing blanks are not part of the path.
  subroutine load(self, path, status)
    class(emulator), intent(inout) :: self
    character(*), intent(in) :: path
    integer, intent(out) :: status
    call self%free()
    status = c_load(trim(path) // c_null_char, self%handle)
  end subroutine

  ! From the file's contents, such as another rank has broadcast.
  subroutine load_bytes(self, bytes, status)
    class(emulator), intent(inout) :: self
    integer(c_int8_t), intent(in), contiguous :: bytes(:)
    integer, intent(out) :: status
    call self%free()
    status = c_load_bytes(bytes, size(bytes, kind=c_size_t), self%handle)
  end subroutine

  subroutine free(self)
    class(emulator), intent(inout) :: self
    call c_free(self%handle)
    self%handle = c_null_ptr
  end subroutine

  ! `used` is the widest that this CPU has within `bits`: 128, 256 or 512.
  subroutine limit_vectors(self, bits, used)
    class(emulator), intent(inout) :: self
    integer, intent(in) :: bits
    integer, intent(out) :: used
    used = c_limit_vectors(self%handle, int(bits, c_int))
  end subroutine

  ! Padded with blanks.
  recursive function emulator_message(status) result(message)
    integer, intent(in) :: status
    character(160) :: message
    character(:), allocatable :: text
    call copy_text(c_message(int(status, c_int)), text)
    message = text
  end function

  pure integer function input_count(self)
    class(emulator), intent(in) :: self
    input_count = c_input_count(self%handle)
  end function

  pure integer function output_count(self)
    class(emulator), intent(in) :: self
    output_count = c_output_count(self%handle)
  end function

  ! One for each scalar output, and one for each cell of a field.
  pure integer function column_count(self)
    class(emulator), intent(in) :: self
    column_count = c_column_count(self%handle)
  end function

  ! 0 where there is none of that name, as for find_output.
  pure integer function find_input(self, name)
    class(emulator), intent(in) :: self
    character(*), intent(in) :: name
    find_input = c_find_input(self%handle, trim(name) // c_null_char) + 1
  end function

  pure integer function find_output(self, name)
    class(emulator), intent(in) :: self
    character(*), intent(in) :: name
    find_output = c_find_output(self%handle, trim(name) // c_null_char) + 1
  end function

  ! The value to give an input for one of its categories, or -1 if it has none of that name. Codes start at 0.
  pure integer function category_code(self, position, category)
    class(emulator), intent(in) :: self
    integer, intent(in) :: position
    character(*), intent(in) :: category
    category_code = c_category_code(self%handle, int(position - 1, c_int), trim(category) // c_null_char)
  end function

  ! That of the manifest. Keep it in a restart file, to know that a run goes on with the same emulator.
  recursive function fingerprint(self)
    class(emulator), intent(in) :: self
    character(64) :: fingerprint
    character(:), allocatable :: text
    call copy_text(c_fingerprint(self%handle), text)
    fingerprint = text
  end function

  pure logical function is_differentiable(self)
    class(emulator), intent(in) :: self
    is_differentiable = c_is_differentiable(self%handle) /= 0
  end function

  pure integer function state_count(self)
    class(emulator), intent(in) :: self
    state_count = c_state_count(self%handle)
  end function

  pure integer function forcing_count(self)
    class(emulator), intent(in) :: self
    forcing_count = c_forcing_count(self%handle)
  end function

  ! The output that a column of the state is, or 0.
  pure integer function state_output(self, position)
    class(emulator), intent(in) :: self
    integer, intent(in) :: position
    state_output = c_state_output(self%handle, int(position - 1, c_int)) + 1
  end function

  ! The input that a column of the forcing is, or 0.
  pure integer function forcing_input(self, position)
    class(emulator), intent(in) :: self
    integer, intent(in) :: position
    forcing_input = c_forcing_input(self%handle, int(position - 1, c_int)) + 1
  end function

  ! A column of the state, by its output's name, or 0.
  pure integer function find_state(self, name)
    class(emulator), intent(in) :: self
    character(*), intent(in) :: name
    find_state = c_find_state(self%handle, trim(name) // c_null_char) + 1
  end function

  pure integer function find_forcing(self, name)
    class(emulator), intent(in) :: self
    character(*), intent(in) :: name
    find_forcing = c_find_forcing(self%handle, trim(name) // c_null_char) + 1
  end function

  pure integer function step_years(self)
    class(emulator), intent(in) :: self
    step_years = c_step_years(self%handle)
  end function

  pure integer function history_count(self)
    class(emulator), intent(in) :: self
    history_count = c_history_count(self%handle)
  end function

  ! The source is 0 for a column of the forcing that is not lagged, and so is the host's to give.
  recursive type(emulator_lag) function lag(self, position)
    class(emulator), intent(in) :: self
    integer, intent(in) :: position
    type(c_ptr) :: address
    integer(c_int32_t), pointer :: own(:)
    lag = emulator_lag()
    address = c_lag_at(self%handle, int(position - 1, c_int))
    if (.not. c_associated(address)) return
    call c_f_pointer(address, own, [3])
    lag = emulator_lag(own(1) + 1, own(2), own(3))
  end function

  ! The name is empty where there is no such position, as for `output`.
  recursive type(emulator_input) function input(self, position) result(found)
    class(emulator), intent(in) :: self
    integer, intent(in) :: position
    type(c_input), pointer :: own
    found%name = ""
    found%units = ""
    if (position < 1 .or. position > self%input_count()) return
    call c_f_pointer(c_input_at(self%handle, int(position - 1, c_int)), own)
    call copy_text(own%name, found%name)
    call copy_text(own%units, found%units)
    found%lower = own%lower
    found%upper = own%upper
  end function

  recursive type(emulator_output) function output(self, position) result(found)
    class(emulator), intent(in) :: self
    integer, intent(in) :: position
    type(c_output), pointer :: own
    integer(c_int32_t), pointer :: values(:)
    found%name = ""
    found%units = ""
    allocate (found%shape(0), found%cells(0))
    if (position < 1 .or. position > self%output_count()) return
    call c_f_pointer(c_output_at(self%handle, int(position - 1, c_int)), own)
    call copy_text(own%name, found%name)
    call copy_text(own%units, found%units)
    found%lower = own%lower
    found%upper = own%upper
    found%first_column = own%first_column + 1
    found%last_column = own%first_column + own%columns
    call c_f_pointer(own%shape, values, [own%rank])
    found%shape = values(own%rank:1:-1)
    call c_f_pointer(own%cells, values, [own%columns])
    found%cells = values + 1
  end function

  recursive subroutine copy_text(address, text)
    type(c_ptr), intent(in) :: address
    character(:), allocatable, intent(out) :: text
    character(kind=c_char), pointer :: letters(:)
    call c_f_pointer(address, letters, [c_strlen(address)])
    allocate (character(size(letters)) :: text)
    text(:) = transfer(letters, text)
  end subroutine

  ! x is (rows, inputs), and mean and sd are (rows, columns). input_flags is like x, and says which values are at fault.
  ! With `transposed`, all of them have their rows last.
  recursive subroutine predict_rows64(self, x, mean, sd, status, flags, transposed, input_flags)
    class(emulator), intent(in) :: self
    real(c_double), intent(in), target :: x(:, :)
    real(c_double), intent(inout), target :: mean(:, :)
    real(c_double), intent(inout), target, optional :: sd(:, :)
    integer, intent(out) :: status
    integer(c_int), intent(inout), target, optional :: flags(:), input_flags(:, :)
    logical, intent(in), optional :: transposed
    status = called(self, PLAIN, 8, transposed, call_arrays(x=view_rows64(x), mean=view_rows64(mean), &
      sd=view_rows64(sd), flags=view_flags(flags), input_flags=view_input_flags(input_flags)))
  end subroutine

  recursive subroutine predict_rows32(self, x, mean, sd, status, flags, transposed, input_flags)
    class(emulator), intent(in) :: self
    real(c_float), intent(in), target :: x(:, :)
    real(c_float), intent(inout), target :: mean(:, :)
    real(c_float), intent(inout), target, optional :: sd(:, :)
    integer, intent(out) :: status
    integer(c_int), intent(inout), target, optional :: flags(:), input_flags(:, :)
    logical, intent(in), optional :: transposed
    status = called(self, PLAIN, 4, transposed, call_arrays(x=view_rows32(x), mean=view_rows32(mean), &
      sd=view_rows32(sd), flags=view_flags(flags), input_flags=view_input_flags(input_flags)))
  end subroutine

  recursive subroutine predict_row64(self, x, mean, sd, status, input_flags)
    class(emulator), intent(in) :: self
    real(c_double), intent(in), target :: x(:)
    real(c_double), intent(inout), target :: mean(:)
    real(c_double), intent(inout), target, optional :: sd(:)
    integer, intent(out) :: status
    integer(c_int), intent(inout), target, optional :: input_flags(:)
    status = called(self, PLAIN, 8, .true., call_arrays(x=view_row64(x), mean=view_row64(mean), sd=view_row64(sd), &
      input_flags=view_flags(input_flags)))
  end subroutine

  recursive subroutine predict_row32(self, x, mean, sd, status, input_flags)
    class(emulator), intent(in) :: self
    real(c_float), intent(in), target :: x(:)
    real(c_float), intent(inout), target :: mean(:)
    real(c_float), intent(inout), target, optional :: sd(:)
    integer, intent(out) :: status
    integer(c_int), intent(inout), target, optional :: input_flags(:)
    status = called(self, PLAIN, 4, .true., call_arrays(x=view_row32(x), mean=view_row32(mean), sd=view_row32(sd), &
      input_flags=view_flags(input_flags)))
  end subroutine

  ! The Jacobian-vector product: dmean is set to J dx, where J is the Jacobian of the mean at x.
  recursive subroutine jvp_rows64(self, x, dx, dmean, status, mean, flags, transposed)
    class(emulator), intent(in) :: self
    real(c_double), intent(in), target :: x(:, :), dx(:, :)
    real(c_double), intent(inout), target :: dmean(:, :)
    real(c_double), intent(inout), target, optional :: mean(:, :)
    integer, intent(out) :: status
    integer(c_int), intent(inout), target, optional :: flags(:)
    logical, intent(in), optional :: transposed
    status = called(self, TANGENT, 8, transposed, call_arrays(x=view_rows64(x), dx=view_rows64(dx), &
      dmean=view_rows64(dmean), mean=view_rows64(mean), flags=view_flags(flags)))
  end subroutine

  recursive subroutine jvp_rows32(self, x, dx, dmean, status, mean, flags, transposed)
    class(emulator), intent(in) :: self
    real(c_float), intent(in), target :: x(:, :), dx(:, :)
    real(c_float), intent(inout), target :: dmean(:, :)
    real(c_float), intent(inout), target, optional :: mean(:, :)
    integer, intent(out) :: status
    integer(c_int), intent(inout), target, optional :: flags(:)
    logical, intent(in), optional :: transposed
    status = called(self, TANGENT, 4, transposed, call_arrays(x=view_rows32(x), dx=view_rows32(dx), &
      dmean=view_rows32(dmean), mean=view_rows32(mean), flags=view_flags(flags)))
  end subroutine

  recursive subroutine jvp_row64(self, x, dx, dmean, status, mean)
    class(emulator), intent(in) :: self
    real(c_double), intent(in), target :: x(:), dx(:)
    real(c_double), intent(inout), target :: dmean(:)
    real(c_double), intent(inout), target, optional :: mean(:)
    integer, intent(out) :: status
    status = called(self, TANGENT, 8, .true., call_arrays(x=view_row64(x), dx=view_row64(dx), dmean=view_row64(dmean), &
      mean=view_row64(mean)))
  end subroutine

  recursive subroutine jvp_row32(self, x, dx, dmean, status, mean)
    class(emulator), intent(in) :: self
    real(c_float), intent(in), target :: x(:), dx(:)
    real(c_float), intent(inout), target :: dmean(:)
    real(c_float), intent(inout), target, optional :: mean(:)
    integer, intent(out) :: status
    status = called(self, TANGENT, 4, .true., call_arrays(x=view_row32(x), dx=view_row32(dx), dmean=view_row32(dmean), &
      mean=view_row32(mean)))
  end subroutine

  ! The vector-Jacobian product: dx is set to J' dmean.
  recursive subroutine vjp_rows64(self, x, dx, dmean, status, mean, flags, transposed)
    class(emulator), intent(in) :: self
    real(c_double), intent(in), target :: x(:, :), dmean(:, :)
    real(c_double), intent(inout), target :: dx(:, :)
    real(c_double), intent(inout), target, optional :: mean(:, :)
    integer, intent(out) :: status
    integer(c_int), intent(inout), target, optional :: flags(:)
    logical, intent(in), optional :: transposed
    status = called(self, ADJOINT, 8, transposed, call_arrays(x=view_rows64(x), dx=view_rows64(dx), &
      dmean=view_rows64(dmean), mean=view_rows64(mean), flags=view_flags(flags)))
  end subroutine

  recursive subroutine vjp_rows32(self, x, dx, dmean, status, mean, flags, transposed)
    class(emulator), intent(in) :: self
    real(c_float), intent(in), target :: x(:, :), dmean(:, :)
    real(c_float), intent(inout), target :: dx(:, :)
    real(c_float), intent(inout), target, optional :: mean(:, :)
    integer, intent(out) :: status
    integer(c_int), intent(inout), target, optional :: flags(:)
    logical, intent(in), optional :: transposed
    status = called(self, ADJOINT, 4, transposed, call_arrays(x=view_rows32(x), dx=view_rows32(dx), &
      dmean=view_rows32(dmean), mean=view_rows32(mean), flags=view_flags(flags)))
  end subroutine

  recursive subroutine vjp_row64(self, x, dx, dmean, status, mean)
    class(emulator), intent(in) :: self
    real(c_double), intent(in), target :: x(:), dmean(:)
    real(c_double), intent(inout), target :: dx(:)
    real(c_double), intent(inout), target, optional :: mean(:)
    integer, intent(out) :: status
    status = called(self, ADJOINT, 8, .true., call_arrays(x=view_row64(x), dx=view_row64(dx), dmean=view_row64(dmean), &
      mean=view_row64(mean)))
  end subroutine

  recursive subroutine vjp_row32(self, x, dx, dmean, status, mean)
    class(emulator), intent(in) :: self
    real(c_float), intent(in), target :: x(:), dmean(:)
    real(c_float), intent(inout), target :: dx(:)
    real(c_float), intent(inout), target, optional :: mean(:)
    integer, intent(out) :: status
    status = called(self, ADJOINT, 4, .true., call_arrays(x=view_row32(x), dx=view_row32(dx), dmean=view_row32(dmean), &
      mean=view_row32(mean)))
  end subroutine

  ! Advances state (rows, states) in place, under forcing (rows, forcings). mean and sd have all the step's outputs.
  recursive subroutine step_rows64(self, state, forcing, status, mean, sd, flags, transposed, input_flags)
    class(emulator), intent(in) :: self
    real(c_double), intent(in), target :: forcing(:, :)
    real(c_double), intent(inout), target :: state(:, :)
    real(c_double), intent(inout), target, optional :: mean(:, :), sd(:, :)
    integer, intent(out) :: status
    integer(c_int), intent(inout), target, optional :: flags(:), input_flags(:, :)
    logical, intent(in), optional :: transposed
    status = called(self, PLAIN, 8, transposed, call_arrays(state=view_rows64(state), x=view_rows64(forcing), &
      mean=view_rows64(mean), sd=view_rows64(sd), flags=view_flags(flags), input_flags=view_input_flags(input_flags)))
  end subroutine

  recursive subroutine step_rows32(self, state, forcing, status, mean, sd, flags, transposed, input_flags)
    class(emulator), intent(in) :: self
    real(c_float), intent(in), target :: forcing(:, :)
    real(c_float), intent(inout), target :: state(:, :)
    real(c_float), intent(inout), target, optional :: mean(:, :), sd(:, :)
    integer, intent(out) :: status
    integer(c_int), intent(inout), target, optional :: flags(:), input_flags(:, :)
    logical, intent(in), optional :: transposed
    status = called(self, PLAIN, 4, transposed, call_arrays(state=view_rows32(state), x=view_rows32(forcing), &
      mean=view_rows32(mean), sd=view_rows32(sd), flags=view_flags(flags), input_flags=view_input_flags(input_flags)))
  end subroutine

  recursive subroutine step_row64(self, state, forcing, status, mean, sd, input_flags)
    class(emulator), intent(in) :: self
    real(c_double), intent(in), target :: forcing(:)
    real(c_double), intent(inout), target :: state(:)
    real(c_double), intent(inout), target, optional :: mean(:), sd(:)
    integer, intent(out) :: status
    integer(c_int), intent(inout), target, optional :: input_flags(:)
    status = called(self, PLAIN, 8, .true., call_arrays(state=view_row64(state), x=view_row64(forcing), &
      mean=view_row64(mean), sd=view_row64(sd), input_flags=view_flags(input_flags)))
  end subroutine

  recursive subroutine step_row32(self, state, forcing, status, mean, sd, input_flags)
    class(emulator), intent(in) :: self
    real(c_float), intent(in), target :: forcing(:)
    real(c_float), intent(inout), target :: state(:)
    real(c_float), intent(inout), target, optional :: mean(:), sd(:)
    integer, intent(out) :: status
    integer(c_int), intent(inout), target, optional :: input_flags(:)
    status = called(self, PLAIN, 4, .true., call_arrays(state=view_row32(state), x=view_row32(forcing), &
      mean=view_row32(mean), sd=view_row32(sd), input_flags=view_flags(input_flags)))
  end subroutine

  ! The tangent linear step advances both state and dstate.
  recursive subroutine tangent_rows64(self, state, dstate, forcing, status, dforcing, dmean, mean, flags, transposed)
    class(emulator), intent(in) :: self
    real(c_double), intent(in), target :: forcing(:, :)
    real(c_double), intent(inout), target :: state(:, :), dstate(:, :)
    real(c_double), intent(in), target, optional :: dforcing(:, :)
    real(c_double), intent(inout), target, optional :: dmean(:, :), mean(:, :)
    integer, intent(out) :: status
    integer(c_int), intent(inout), target, optional :: flags(:)
    logical, intent(in), optional :: transposed
    status = called(self, TANGENT, 8, transposed, call_arrays(state=view_rows64(state), dstate=view_rows64(dstate), &
      x=view_rows64(forcing), dx=view_rows64(dforcing), dmean=view_rows64(dmean), mean=view_rows64(mean), &
      flags=view_flags(flags)))
  end subroutine

  recursive subroutine tangent_rows32(self, state, dstate, forcing, status, dforcing, dmean, mean, flags, transposed)
    class(emulator), intent(in) :: self
    real(c_float), intent(in), target :: forcing(:, :)
    real(c_float), intent(inout), target :: state(:, :), dstate(:, :)
    real(c_float), intent(in), target, optional :: dforcing(:, :)
    real(c_float), intent(inout), target, optional :: dmean(:, :), mean(:, :)
    integer, intent(out) :: status
    integer(c_int), intent(inout), target, optional :: flags(:)
    logical, intent(in), optional :: transposed
    status = called(self, TANGENT, 4, transposed, call_arrays(state=view_rows32(state), dstate=view_rows32(dstate), &
      x=view_rows32(forcing), dx=view_rows32(dforcing), dmean=view_rows32(dmean), mean=view_rows32(mean), &
      flags=view_flags(flags)))
  end subroutine

  recursive subroutine tangent_row64(self, state, dstate, forcing, status, dforcing, dmean, mean)
    class(emulator), intent(in) :: self
    real(c_double), intent(in), target :: forcing(:)
    real(c_double), intent(inout), target :: state(:), dstate(:)
    real(c_double), intent(in), target, optional :: dforcing(:)
    real(c_double), intent(inout), target, optional :: dmean(:), mean(:)
    integer, intent(out) :: status
    status = called(self, TANGENT, 8, .true., call_arrays(state=view_row64(state), dstate=view_row64(dstate), &
      x=view_row64(forcing), dx=view_row64(dforcing), dmean=view_row64(dmean), mean=view_row64(mean)))
  end subroutine

  recursive subroutine tangent_row32(self, state, dstate, forcing, status, dforcing, dmean, mean)
    class(emulator), intent(in) :: self
    real(c_float), intent(in), target :: forcing(:)
    real(c_float), intent(inout), target :: state(:), dstate(:)
    real(c_float), intent(in), target, optional :: dforcing(:)
    real(c_float), intent(inout), target, optional :: dmean(:), mean(:)
    integer, intent(out) :: status
    status = called(self, TANGENT, 4, .true., call_arrays(state=view_row32(state), dstate=view_row32(dstate), &
      x=view_row32(forcing), dx=view_row32(dforcing), dmean=view_row32(dmean), mean=view_row32(mean)))
  end subroutine

  ! The adjoint step takes the state from before the step, and carries the gradient dstate back over it.
  recursive subroutine adjoint_rows64(self, state, dstate, forcing, status, dforcing, dmean, mean, flags, transposed)
    class(emulator), intent(in) :: self
    real(c_double), intent(in), target :: state(:, :), forcing(:, :)
    real(c_double), intent(inout), target :: dstate(:, :)
    real(c_double), intent(in), target, optional :: dmean(:, :)
    real(c_double), intent(inout), target, optional :: dforcing(:, :), mean(:, :)
    integer, intent(out) :: status
    integer(c_int), intent(inout), target, optional :: flags(:)
    logical, intent(in), optional :: transposed
    status = called(self, ADJOINT, 8, transposed, call_arrays(state=view_rows64(state), dstate=view_rows64(dstate), &
      x=view_rows64(forcing), dx=view_rows64(dforcing), dmean=view_rows64(dmean), mean=view_rows64(mean), &
      flags=view_flags(flags)))
  end subroutine

  recursive subroutine adjoint_rows32(self, state, dstate, forcing, status, dforcing, dmean, mean, flags, transposed)
    class(emulator), intent(in) :: self
    real(c_float), intent(in), target :: state(:, :), forcing(:, :)
    real(c_float), intent(inout), target :: dstate(:, :)
    real(c_float), intent(in), target, optional :: dmean(:, :)
    real(c_float), intent(inout), target, optional :: dforcing(:, :), mean(:, :)
    integer, intent(out) :: status
    integer(c_int), intent(inout), target, optional :: flags(:)
    logical, intent(in), optional :: transposed
    status = called(self, ADJOINT, 4, transposed, call_arrays(state=view_rows32(state), dstate=view_rows32(dstate), &
      x=view_rows32(forcing), dx=view_rows32(dforcing), dmean=view_rows32(dmean), mean=view_rows32(mean), &
      flags=view_flags(flags)))
  end subroutine

  recursive subroutine adjoint_row64(self, state, dstate, forcing, status, dforcing, dmean, mean)
    class(emulator), intent(in) :: self
    real(c_double), intent(in), target :: state(:), forcing(:)
    real(c_double), intent(inout), target :: dstate(:)
    real(c_double), intent(in), target, optional :: dmean(:)
    real(c_double), intent(inout), target, optional :: dforcing(:), mean(:)
    integer, intent(out) :: status
    status = called(self, ADJOINT, 8, .true., call_arrays(state=view_row64(state), dstate=view_row64(dstate), &
      x=view_row64(forcing), dx=view_row64(dforcing), dmean=view_row64(dmean), mean=view_row64(mean)))
  end subroutine

  recursive subroutine adjoint_row32(self, state, dstate, forcing, status, dforcing, dmean, mean)
    class(emulator), intent(in) :: self
    real(c_float), intent(in), target :: state(:), forcing(:)
    real(c_float), intent(inout), target :: dstate(:)
    real(c_float), intent(in), target, optional :: dmean(:)
    real(c_float), intent(inout), target, optional :: dforcing(:), mean(:)
    integer, intent(out) :: status
    status = called(self, ADJOINT, 4, .true., call_arrays(state=view_row32(state), dstate=view_row32(dstate), &
      x=view_row32(forcing), dx=view_row32(dforcing), dmean=view_row32(dmean), mean=view_row32(mean)))
  end subroutine

  ! Call this once before each step. It sets the lagged columns of the forcing, and brings the history up to date.
  ! If `first`, all earlier steps are taken to have had this forcing.
  recursive subroutine lags_rows64(self, forcing, history, first, status, transposed)
    class(emulator), intent(in) :: self
    real(c_double), intent(inout), target :: forcing(:, :), history(:, :)
    logical, intent(in) :: first
    integer, intent(out) :: status
    logical, intent(in), optional :: transposed
    status = lags_filled(self, 8, transposed, view_rows64(forcing), view_rows64(history), first)
  end subroutine

  recursive subroutine lags_rows32(self, forcing, history, first, status, transposed)
    class(emulator), intent(in) :: self
    real(c_float), intent(inout), target :: forcing(:, :), history(:, :)
    logical, intent(in) :: first
    integer, intent(out) :: status
    logical, intent(in), optional :: transposed
    status = lags_filled(self, 4, transposed, view_rows32(forcing), view_rows32(history), first)
  end subroutine

  recursive subroutine lags_row64(self, forcing, history, first, status)
    class(emulator), intent(in) :: self
    real(c_double), intent(inout), target :: forcing(:), history(:)
    logical, intent(in) :: first
    integer, intent(out) :: status
    status = lags_filled(self, 8, .true., view_row64(forcing), view_row64(history), first)
  end subroutine

  recursive subroutine lags_row32(self, forcing, history, first, status)
    class(emulator), intent(in) :: self
    real(c_float), intent(inout), target :: forcing(:), history(:)
    logical, intent(in) :: first
    integer, intent(out) :: status
    status = lags_filled(self, 4, .true., view_row32(forcing), view_row32(history), first)
  end subroutine

  recursive integer function lags_filled(self, real_size, transposed, forcing, history, first) result(status)
    class(emulator), intent(in) :: self
    integer, intent(in) :: real_size
    logical, intent(in), optional :: transposed
    type(c_array), intent(in) :: forcing, history
    logical, intent(in) :: first
    status = c_fill_lags(self%handle, int(real_size, c_int), turned(forcing, transposed), turned(history, transposed), &
      merge(1_c_int, 0_c_int, first))
  end function

  recursive integer function called(self, pass, real_size, transposed, given) result(status)
    class(emulator), intent(in) :: self
    integer, intent(in) :: pass, real_size
    logical, intent(in), optional :: transposed
    type(call_arrays), intent(in) :: given
    type(c_array), target :: arrays(9)
    type(c_ptr) :: at(9)
    integer :: i
    arrays(1) = given%x
    arrays(2) = given%dx
    arrays(3) = given%state
    arrays(4) = given%dstate
    arrays(5) = given%mean
    arrays(6) = given%dmean
    arrays(7) = given%sd
    arrays(8) = given%flags
    arrays(9) = given%input_flags
    do i = 1, 9
      at(i) = c_null_ptr
      if (arrays(i)%rows < 0) cycle
      if (i /= 8) arrays(i) = turned(arrays(i), transposed)
      at(i) = c_loc(arrays(i))
    end do
    status = c_call(self%handle, int(pass, c_int), int(real_size, c_int), at)
  end function

  recursive type(c_array) function turned(view, transposed)
    type(c_array), intent(in) :: view
    logical, intent(in), optional :: transposed
    turned = view
    if (.not. present(transposed)) return
    if (transposed) turned = c_array(view%data, view%columns, view%rows, view%column_step, view%row_step)
  end function

  ! The views describe an array where it lies, from the addresses of its first element and that one's neighbours.
  recursive type(c_array) function view_rows64(a) result(view)
    real(c_double), intent(in), target, optional :: a(:, :)
    view = c_array()
    if (present(a)) view = c_array(c_null_ptr, size(a, 1), size(a, 2))
    if (min(view%rows, view%columns) < 1) return
    call locate(view, c_loc(a(1, 1)), c_loc(a(min(2, size(a, 1)), 1)), c_loc(a(1, min(2, size(a, 2)))))
  end function

  recursive type(c_array) function view_rows32(a) result(view)
    real(c_float), intent(in), target, optional :: a(:, :)
    view = c_array()
    if (present(a)) view = c_array(c_null_ptr, size(a, 1), size(a, 2))
    if (min(view%rows, view%columns) < 1) return
    call locate(view, c_loc(a(1, 1)), c_loc(a(min(2, size(a, 1)), 1)), c_loc(a(1, min(2, size(a, 2)))))
  end function

  recursive type(c_array) function view_row64(a) result(view)
    real(c_double), intent(in), target, optional :: a(:)
    view = c_array()
    if (present(a)) view = c_array(c_null_ptr, size(a), 1)
    if (view%rows > 0) call locate(view, c_loc(a(1)), c_loc(a(min(2, size(a)))), c_loc(a(1)))
  end function

  recursive type(c_array) function view_row32(a) result(view)
    real(c_float), intent(in), target, optional :: a(:)
    view = c_array()
    if (present(a)) view = c_array(c_null_ptr, size(a), 1)
    if (view%rows > 0) call locate(view, c_loc(a(1)), c_loc(a(min(2, size(a)))), c_loc(a(1)))
  end function

  recursive type(c_array) function view_flags(a) result(view)
    integer(c_int), intent(in), target, optional :: a(:)
    view = c_array()
    if (present(a)) view = c_array(c_null_ptr, size(a), 1)
    if (view%rows > 0) call locate(view, c_loc(a(1)), c_loc(a(min(2, size(a)))), c_loc(a(1)))
  end function

  recursive type(c_array) function view_input_flags(a) result(view)
    integer(c_int), intent(in), target, optional :: a(:, :)
    view = c_array()
    if (present(a)) view = c_array(c_null_ptr, size(a, 1), size(a, 2))
    if (min(view%rows, view%columns) < 1) return
    call locate(view, c_loc(a(1, 1)), c_loc(a(min(2, size(a, 1)), 1)), c_loc(a(1, min(2, size(a, 2)))))
  end function

  recursive subroutine locate(view, first, next_row, next_column)
    type(c_array), intent(inout) :: view
    type(c_ptr), intent(in) :: first, next_row, next_column
    view%data = first
    view%row_step = transfer(next_row, 0_c_intptr_t) - transfer(first, 0_c_intptr_t)
    view%column_step = transfer(next_column, 0_c_intptr_t) - transfer(first, 0_c_intptr_t)
  end subroutine

end module
