/* The contents of a weights file, in the order that native.py writes them.
 *
 * Nothing in them is trusted, even under a valid checksum: every size and index that prediction relies on is checked
 * here, and no allocation is more than a fixed multiple of the bytes that remain.
 */
#include <float.h>
#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "emulators_internal.h"

enum { MOST_DEPTH = 32, FIRST_FORMAT = 1 };

typedef struct {
    const unsigned char *at;
    size_t left, depth;
    int format;
    int needs_variance; /* Whether a mean depends on the variance of the part that is being read. */
    emulator *model;
    jmp_buf escape;
} reader;

static void require(reader *in, int condition)
{
    if (!condition) longjmp(in->escape, EMULATOR_DAMAGED);
}

/* Zeroed, aligned to a line, and freed with the model. */
static void *allocate(reader *in, uint64_t count, size_t size)
{
    void **block = count < (SIZE_MAX - 2 * LINE_BYTES) / size ? calloc((size_t)count * size + 2 * LINE_BYTES, 1) : NULL;
    if (!block) longjmp(in->escape, EMULATOR_NO_MEMORY);
    *block = in->model->allocations;
    in->model->allocations = block;
    return ALIGNED(block + 1);
}

static const unsigned char *take(reader *in, uint64_t count, size_t size)
{
    require(in, count <= in->left / size);
    const unsigned char *start = in->at;
    in->at += count * size, in->left -= (size_t)count * size;
    return start;
}

static size_t whole(reader *in, size_t least, size_t most)
{
    const uint32_t value = word_at(take(in, 1, 4));
    require(in, value >= least && value <= most && value <= INT32_MAX);
    return value;
}

/* A number of things that each take some of the bytes that remain. */
static size_t how_many(reader *in, size_t least) { return whole(in, least, in->left / 4); }

/* Every array states its length, which must be the one that the sizes so far imply. */
static const unsigned char *array(reader *in, uint64_t count, size_t size)
{
    require(in, whole(in, 0, INT32_MAX) == count);
    return take(in, count, size);
}

static double double_at(reader *in, const unsigned char *bytes, double least, double most)
{
    const uint64_t bits = long_word_at(bytes);
    double value;
    memcpy(&value, &bits, sizeof value);
    require(in, value >= least && value <= most);
    return value;
}

static float float_at(reader *in, const unsigned char *bytes, float most)
{
    const uint32_t bits = word_at(bytes);
    float value;
    memcpy(&value, &bits, sizeof value);
    require(in, value >= -FLT_MAX && value <= most);
    return value;
}

static double number(reader *in, double least, double most) { return double_at(in, take(in, 1, 8), least, most); }

/* Finite, and padded with zeros. */
static double *numbers(reader *in, uint64_t count, double least)
{
    const unsigned char *bytes = array(in, count, 8);
    double *values = allocate(in, PADDED(float, count), sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = double_at(in, bytes + 8 * i, least, DBL_MAX);
    return values;
}

static int32_t *indices(reader *in, uint64_t count, uint64_t limit)
{
    const unsigned char *bytes = array(in, count, 4);
    int32_t *values = allocate(in, count, sizeof *values);
    for (size_t i = 0; i < count; i++) {
        require(in, word_at(bytes + 4 * i) < limit && word_at(bytes + 4 * i) <= INT32_MAX);
        values[i] = (int32_t)word_at(bytes + 4 * i);
    }
    return values;
}

static const char *text(reader *in)
{
    const size_t length = whole(in, 0, in->left);
    const unsigned char *bytes = take(in, length, 1);
    require(in, !memchr(bytes, 0, length));
    return memcpy(allocate(in, length + 1, 1), bytes, length);
}

static size_t panel_place(size_t line, size_t inputs, size_t row, size_t output)
{
    return (output / line * (inputs + 1) + row) * line + output % line;
}

enum { ALSO_FLOATS = 1, ALSO_TRANSPOSED = 2 };

static dense empty_layer(reader *in, size_t inputs, size_t outputs, int also)
{
    dense made = {.inputs = inputs, .outputs = outputs, .height = inputs + 1};
    made.panels = allocate(in, (uint64_t)made.height * PADDED(double, outputs), sizeof(double));
    if (also & ALSO_FLOATS) made.float_panels = allocate(in, (uint64_t)made.height * PADDED(float, outputs), 4);
    return made;
}

static void set_weight(const dense *own, size_t row, size_t output, double value)
{
    ((double *)own->panels)[panel_place(LINE(double), own->inputs, row, output)] = value;
    if (!own->float_panels) return;
    const float narrow = fabs(value) < FLT_MIN ? 0 : (float)value;
    ((float *)own->float_panels)[panel_place(LINE(float), own->inputs, row, output)] = narrow;
}

/* Stored as (1 + inputs, outputs), with the offsets first. */
static dense layer(reader *in, size_t inputs, size_t outputs, double least, int also)
{
    const unsigned char *bytes = array(in, (uint64_t)(inputs + 1) * outputs, 8);
    dense made = empty_layer(in, inputs, outputs, also), *back = NULL;
    if (also & ALSO_TRANSPOSED) {
        made.transposed = back = allocate(in, 1, sizeof *back);
        *back = starting(empty_layer(in, outputs, inputs, also), FROM_ZERO);
    }
    for (size_t k = 0; k <= inputs; k++)
        for (size_t j = 0; j < outputs; j++, bytes += 8) {
            const double value = double_at(in, bytes, least, DBL_MAX);
            set_weight(&made, k, j, value);
            if (back && k) set_weight(back, j + 1, k - 1, value);
        }
    return made;
}

static dense matrix(reader *in, size_t inputs, size_t outputs, int also)
{
    return layer(in, inputs, outputs, -DBL_MAX, also);
}

/* The weights of a layer that has one output. */
static double *weights_of(reader *in, dense own)
{
    double *weights = allocate(in, own.inputs, sizeof *weights);
    for (size_t k = 0; k < own.inputs; k++) weights[k] = own.panels[panel_place(LINE(double), own.inputs, k + 1, 0)];
    return weights;
}

/* A variance's weights are most of a GP's, so they are transposed only where a derivative needs them. */
static int for_variance(const reader *in) { return in->needs_variance ? ALSO_TRANSPOSED : 0; }

static squares read_squares(reader *in, size_t most_inputs)
{
    squares form = {how_many(in, 0), NULL};
    form.bands = allocate(in, form.count, sizeof *form.bands);
    for (size_t i = 0; i < form.count; i++) {
        const size_t inputs = whole(in, 0, most_inputs);
        form.bands[i] = matrix(in, inputs, whole(in, 1, BAND), for_variance(in));
    }
    return form;
}

static uint64_t larger(uint64_t one, uint64_t other) { return one > other ? one : other; }

static uint64_t jacobian_size(const reader *in, const part *it)
{
    return (uint64_t)it->values * it->inputs * (in->needs_variance ? 2 : 1);
}

static void read_linear(reader *in, part *it)
{
    it->as.linear.mean = matrix(in, it->inputs, it->values, ALSO_TRANSPOSED);
    it->as.linear.variance = numbers(in, it->values, 0);
    it->stack = (uint64_t)it->values + it->inputs;
}

static void read_gp(reader *in, part *it)
{
    gp_part *own = &it->as.gp;
    const size_t inputs = it->inputs;
    own->kernel = (int)whole(in, MATERN52, RBF);
    own->runs = how_many(in, 1);
    own->count = whole(in, 0, it->values);
    own->processes = allocate(in, own->count, sizeof *own->processes);
    for (process *one = own->processes; one < own->processes + own->count; one++) {
        one->output = whole(in, one == own->processes ? 0 : one[-1].output + 1, it->values - 1);
        one->amplitude = number(in, 0, DBL_MAX);
        one->nugget = number(in, 0, DBL_MAX);
        one->metric = numbers(in, inputs, 0);
        one->distances = matrix(in, inputs + 1, own->runs, ALSO_TRANSPOSED);
        one->mean = matrix(in, own->runs + inputs, 1, 0);
        one->weights = weights_of(in, one->mean);
        one->explained = read_squares(in, own->runs);
        one->trend = read_squares(in, own->runs + inputs);
    }
    it->stack = own->runs + 4 * (uint64_t)inputs;
    it->tape = jacobian_size(in, it) + 2 * PADDED(double, own->runs + inputs) + LINE(double);
}

static void read_member(reader *in, const net_part *net, const int32_t *widths, member *own)
{
    const size_t step = PADDED(float, net->inputs), rows = 1 + net->powers;
    const unsigned char *bytes = array(in, (uint64_t)rows * net->inputs, 8);
    own->warp = allocate(in, (uint64_t)rows * step, sizeof(double));
    own->float_warp = allocate(in, (uint64_t)rows * step, sizeof(float));
    for (size_t p = 0; p < rows; p++)
        for (size_t i = p * step; i < p * step + net->inputs; i++, bytes += 8)
            own->float_warp[i] = (float)(own->warp[i] = double_at(in, bytes, -DBL_MAX, DBL_MAX));
    own->layers = allocate(in, net->depth, sizeof *own->layers);
    for (size_t i = 0; i < net->depth; i++)
        own->layers[i] =
            matrix(in, i ? (size_t)widths[i - 1] : net->inputs, (size_t)widths[i], ALSO_FLOATS | ALSO_TRANSPOSED);
}

static void read_net(reader *in, part *it)
{
    net_part *own = &it->as.net;
    const size_t values = it->values;
    own->inputs = own->widest = it->inputs;
    own->activation = (int)whole(in, SILU, RELU);
    own->count = how_many(in, 1);
    own->depth = how_many(in, 1);
    own->powers = how_many(in, 1);
    own->most_log_variance = number(in, 0, 200);
    const int32_t *widths = indices(in, own->depth, in->left);
    require(in, (size_t)widths[own->depth - 1] == 2 * values);
    for (size_t i = 0; i < own->depth; i++) {
        require(in, widths[i] > 0);
        if ((size_t)widths[i] > own->widest) own->widest = (size_t)widths[i];
        own->member_tape += PADDED(float, i ? (size_t)widths[i - 1] : own->inputs);
    }
    own->middle = numbers(in, own->inputs, -DBL_MAX);
    own->gain = numbers(in, own->inputs, -DBL_MAX);
    own->factors = numbers(in, 3 * (uint64_t)values, 0);
    own->members = allocate(in, own->count, sizeof *own->members);
    for (size_t m = 0; m < own->count; m++) read_member(in, own, widths, own->members + m);
    it->stack = 4 * (uint64_t)values + 2 * (uint64_t)own->widest;
    it->tape = (uint64_t)own->count * own->member_tape + (in->needs_variance ? (own->count + 1) * (uint64_t)values : 0);
}

/* Children come after their parent, so every walk ends. */
static size_t read_nodes(reader *in, trees_part *own, size_t inputs, size_t count)
{
    const unsigned char *features = array(in, count, 4), *thresholds = array(in, count, 4);
    const unsigned char *lefts = array(in, count, 4);
    int32_t leaves = 0;
    own->nodes = allocate(in, count, sizeof *own->nodes);
    for (size_t i = 0; i < count; i++) {
        const uint32_t feature = word_at(features + 4 * i), left = word_at(lefts + 4 * i);
        const float threshold = float_at(in, thresholds + 4 * i, INFINITY);
        require(in, feature < inputs && (isinf(threshold) ? left == i : left > i && left < count - 1));
        own->nodes[i] = (node){threshold, (int32_t)feature, (int32_t)left, leaves};
        leaves += left == i;
    }
    return (size_t)leaves;
}

static void read_trees(reader *in, part *it)
{
    trees_part *own = &it->as.trees;
    const size_t values = it->values, nodes = how_many(in, 1);
    own->forests = how_many(in, 1);
    own->trees = how_many(in, 1);
    own->width = whole(in, 1, values);
    const uint64_t count = (uint64_t)read_nodes(in, own, it->inputs, nodes) * own->width;
    const unsigned char *bytes = array(in, count, 4);
    own->values = allocate(in, count, sizeof *own->values);
    for (size_t i = 0; i < count; i++) own->values[i] = float_at(in, bytes + 4 * i, FLT_MAX);
    own->roots = indices(in, (uint64_t)own->forests * own->trees, nodes);
    own->places = indices(in, values, (uint64_t)own->forests * own->width);
    own->trend = matrix(in, it->inputs, values, 0);
    own->scale = numbers(in, values, 0);
    own->floor = numbers(in, values, 0);
    own->factor = numbers(in, values, 0);
    it->stack = 3 * (uint64_t)values + it->inputs;
    in->model->has_trees = 1;
}

static void read_mars(reader *in, part *it)
{
    mars_part *own = &it->as.mars;
    const size_t values = it->values;
    own->terms = whole(in, 1, in->left / values);
    own->degree = whole(in, 1, in->left / values / own->terms);
    const size_t factors = values * own->terms * own->degree;
    own->inputs = indices(in, factors, it->inputs);
    own->hinged = indices(in, factors, 2);
    own->slopes = numbers(in, factors, -DBL_MAX);
    own->offsets = numbers(in, factors, -DBL_MAX);
    own->floor = numbers(in, values, 0);
    own->mean = allocate(in, values, sizeof *own->mean);
    own->weights = allocate(in, values, sizeof *own->weights);
    own->leverage = allocate(in, values, sizeof *own->leverage);
    for (size_t j = 0; j < values; j++) {
        own->mean[j] = matrix(in, own->terms, 1, 0);
        own->weights[j] = weights_of(in, own->mean[j]);
        own->leverage[j] = read_squares(in, own->terms);
    }
    it->stack = (uint64_t)own->terms + own->degree + it->inputs;
    it->tape = jacobian_size(in, it) + (uint64_t)own->terms * own->degree + PADDED(double, own->terms);
}

static void read_part(reader *in, part *it, size_t inputs, size_t values);

/* A wrapper's inner part. `needs_variance` says whether the wrapper's own mean depends on that one's variance. */
static part *read_inner(reader *in, size_t inputs, size_t values, int needs_variance)
{
    part *inner = allocate(in, 1, sizeof *inner);
    const int before = in->needs_variance;
    in->needs_variance |= needs_variance;
    read_part(in, inner, inputs, values);
    in->needs_variance = before;
    return inner;
}

static void read_blend(reader *in, part *it)
{
    blend_part *own = &it->as.blend;
    own->count = how_many(in, 1);
    own->weights = numbers(in, (uint64_t)own->count * it->values, 0);
    own->factor = numbers(in, it->values, 0);
    own->parts = allocate(in, own->count, sizeof *own->parts);
    for (part *one = own->parts; one < own->parts + own->count; one++) {
        read_part(in, one, it->inputs, it->values);
        it->stack = larger(it->stack, one->stack + 2 * (uint64_t)it->values);
        it->tape += one->tape + PADDED(double, it->values);
    }
}

static undoing read_bounds(reader *in)
{
    undoing own = {NO_TRANSFORM, 0, 1, 0, 0};
    own.lower = number(in, -INFINITY, DBL_MAX);
    own.upper = number(in, fmax(own.lower, -DBL_MAX), INFINITY);
    return own;
}

static undoing read_undoing(reader *in)
{
    undoing own = read_bounds(in);
    own.transform = (int)whole(in, 0, LOGIT_TRANSFORM);
    own.origin = number(in, -DBL_MAX, DBL_MAX);
    own.unit = number(in, 0, DBL_MAX);
    return own;
}

static void read_input_scaling(reader *in, scaled_part *own, size_t columns)
{
    own->scales = indices(in, columns, in->format == FIRST_FORMAT ? CATEGORY_SCALE : CATEGORY_SCALE + 1);
    own->input_centre = numbers(in, columns, -DBL_MAX);
    own->input_gain = numbers(in, columns, 0);
}

static void read_value_scaling(reader *in, part *it)
{
    it->as.scaled.centre = numbers(in, it->values, -DBL_MAX);
    it->as.scaled.scale = numbers(in, it->values, 0);
    it->as.scaled.undo = allocate(in, it->values, sizeof *it->as.scaled.undo);
}

static void read_scaled_inner(reader *in, part *it, size_t columns)
{
    scaled_part *own = &it->as.scaled;
    for (size_t j = 0; j < it->values; j++) own->transforms |= own->undo[j].transform != NO_TRANSFORM;
    own->are_straight = columns == it->inputs;
    for (size_t i = 0; i < columns; i++)
        own->are_straight &= own->scales[i] == LINEAR_SCALE && (size_t)own->owners[i] == i;
    own->inner = read_inner(in, columns, it->values, own->transforms);
    it->stack = own->inner->stack + PADDED(float, columns) + (own->transforms && !in->needs_variance ? it->values : 0);
    it->tape = own->inner->tape + columns + (own->transforms ? 4 : 1) * (uint64_t)it->values;
}

static void read_scaled(reader *in, part *it)
{
    scaled_part *own = &it->as.scaled;
    const size_t columns = how_many(in, 1);
    own->owners = indices(in, columns, it->inputs);
    own->codes = indices(in, columns, INT32_MAX);
    own->last_codes = indices(in, columns, INT32_MAX);
    read_input_scaling(in, own, columns);
    read_value_scaling(in, it);
    for (size_t j = 0; j < it->values; j++) own->undo[j] = read_undoing(in);
    read_scaled_inner(in, it, columns);
}

/* Every value must be filled just once. */
static void read_combined(reader *in, part *it)
{
    combined_part *own = &it->as.combined;
    const size_t count = how_many(in, 1);
    part *sources = allocate(in, count, sizeof *sources);
    for (part *source = sources; source < sources + count; source++) {
        const size_t inputs = how_many(in, 1);
        read_part(in, source, inputs, how_many(in, 1));
        it->stack = larger(it->stack, source->stack + PADDED(float, inputs) + 2 * (uint64_t)source->values);
    }
    unsigned char *filled = allocate(in, it->values, 1);
    own->count = whole(in, 1, it->values);
    own->pieces = allocate(in, own->count, sizeof *own->pieces);
    for (piece *one = own->pieces; one < own->pieces + own->count; one++) {
        one->source = sources + whole(in, 0, count - 1);
        one->count = how_many(in, 1);
        one->inputs = indices(in, one->source->inputs, it->inputs);
        one->taken = indices(in, one->count, one->source->values);
        one->places = indices(in, one->count, it->values);
        for (size_t j = 0; j < one->count; j++) require(in, !filled[one->places[j]]++);
        it->tape += one->source->tape;
    }
    require(in, !memchr(filled, 0, it->values));
}

static void read_loadings(reader *in, basis *own, size_t scores, size_t cells)
{
    own->mean = matrix(in, scores, cells, ALSO_TRANSPOSED);
    own->variance = layer(in, scores, cells, 0, own->undo.transform || in->needs_variance ? ALSO_TRANSPOSED : 0);
}

/* What emulator_expand puts on the stack for each row. */
static uint64_t expanding(size_t values, int with_linear_pass)
{
    return 2 * (uint64_t)values + 3 * CELLS_AT_ONCE + (with_linear_pass ? 2 * (uint64_t)values + 7 * CELLS_AT_ONCE : 0);
}

static void read_total(reader *in, summed_part *whole_part, total *own, size_t values)
{
    own->terms = how_many(in, 0);
    own->columns = indices(in, own->terms, values);
    own->slopes = numbers(in, 2 * (uint64_t)own->terms, -DBL_MAX);
    own->offset = number(in, -DBL_MAX, DBL_MAX);
    own->residual = number(in, 0, DBL_MAX);
    own->factor = number(in, 0, DBL_MAX);
    for (size_t k = 0; k < own->terms; k++) require(in, own->slopes[own->terms + k] >= 0);
    own->fields = how_many(in, 0);
    own->cells = allocate(in, own->fields, sizeof *own->cells);
    for (cell_sum *one = own->cells; one < own->cells + own->fields; one++) {
        one->field.undo = read_undoing(in);
        one->field.first_value = whole(in, 0, values - 1);
        const size_t cells = how_many(in, 1), scores = whole(in, 1, values - one->field.first_value);
        read_loadings(in, &one->field, scores, cells);
        one->weights = numbers(in, cells, -DBL_MAX);
        whole_part->transforms |= one->field.undo.transform != NO_TRANSFORM;
    }
}

static void read_summed(reader *in, part *it)
{
    summed_part *own = &it->as.summed;
    own->count = whole(in, 1, it->values - 1);
    const size_t values = it->values - own->count;
    own->scalars = whole(in, 0, values);
    own->totals = allocate(in, own->count, sizeof *own->totals);
    for (size_t i = 0; i < own->count; i++) read_total(in, own, own->totals + i, values);
    own->inner = read_inner(in, it->inputs, values, own->transforms);
    it->stack = 2 * (uint64_t)values + larger(own->inner->stack, expanding(values, 1));
    it->tape = own->inner->tape + 2 * (uint64_t)values;
}

static undoing *each_bounds(reader *in, size_t count)
{
    undoing *bounds = allocate(in, count, sizeof *bounds);
    for (size_t k = 0; k < count; k++) bounds[k] = read_bounds(in);
    return bounds;
}

static void read_stepped(reader *in, part *it)
{
    stepped_part *own = &it->as.stepped;
    own->count = how_many(in, 1);
    own->inputs = indices(in, own->count, it->inputs);
    own->values = indices(in, own->count, it->values);
    own->bounds = each_bounds(in, own->count);
    own->inner = read_inner(in, it->inputs, it->values, 0);
    it->stack = own->inner->stack, it->tape = own->inner->tape + own->count;
}

static affine read_affine(reader *in, size_t inputs, size_t outputs, double least)
{
    return (affine){inputs, outputs, numbers(in, (uint64_t)(inputs + 1) * outputs, least)};
}

static void read_budgeted(reader *in, part *it)
{
    budgeted_part *own = &it->as.budgeted;
    own->count = whole(in, 1, it->values);
    own->inputs = whole(in, 0, it->inputs);
    own->clips = whole(in, 0, own->count);
    own->value = indices(in, own->count, it->values);
    own->input = indices(in, own->inputs, it->inputs);
    own->bounds = each_bounds(in, own->count);
    const size_t size = own->count + own->inputs;
    own->first = read_affine(in, size, own->count, -DBL_MAX);
    own->last = read_affine(in, size, own->count, -DBL_MAX);
    own->mixing = read_affine(in, own->count, own->count, 0);
    own->clip = allocate(in, own->clips, sizeof *own->clip);
    for (clip *one = own->clip; one < own->clip + own->clips; one++) {
        one->place = whole(in, 0, own->count - 1);
        one->limits = read_affine(in, size, how_many(in, 1), -DBL_MAX);
        one->lows = whole(in, 0, one->limits.outputs);
        one->direction = numbers(in, own->count, -DBL_MAX);
    }
    own->inner = read_inner(in, it->inputs, it->values, 0);
    it->stack = larger(own->inner->stack, 3 * (uint64_t)size);
    it->tape = own->inner->tape + (uint64_t)own->clips * size + own->count;
}

/* Tapes are whole lines, so that each part's starts on one. Their sum is capped far above any stack. */
static void settle_tape(part *it)
{
    it->tape = it->tape < UINT32_MAX / 2 ? PADDED(double, it->tape) : UINT32_MAX / 2;
}

static void read_part(reader *in, part *it, size_t inputs, size_t values)
{
    static void (*const readers[])(reader *, part *) = {
        read_linear, read_gp,       read_net,    read_trees,   read_mars,    read_blend,
        read_scaled, read_combined, read_summed, read_stepped, read_budgeted};
    require(in, ++in->depth <= MOST_DEPTH);
    it->inputs = inputs, it->values = values;
    it->kind = (int)whole(in, 0, in->format == FIRST_FORMAT ? BLEND_PART : BUDGETED_PART);
    readers[it->kind](in, it);
    settle_tape(it);
    in->depth--;
}

static void read_inputs(reader *in, emulator *model)
{
    model->inputs = how_many(in, 1);
    model->input = allocate(in, model->inputs, sizeof *model->input);
    model->categories = allocate(in, model->inputs, sizeof *model->categories);
    for (emulator_input *one = model->input; one < model->input + model->inputs; one++) {
        one->name = text(in);
        one->units = text(in);
        one->lower = number(in, -DBL_MAX, DBL_MAX);
        one->upper = number(in, one->lower, DBL_MAX);
    }
}

static void read_scales(reader *in, emulator *model)
{
    model->scales = indices(in, model->inputs, CATEGORY_SCALE + 1);
    for (size_t i = 0; i < model->inputs; i++) {
        if (model->scales[i] != CATEGORY_SCALE) continue;
        category_list *own = model->categories + i;
        own->count = how_many(in, 1);
        own->names = allocate(in, own->count, sizeof *own->names);
        for (size_t k = 0; k < own->count; k++) own->names[k] = text(in);
    }
}

static void read_field(reader *in, emulator_output *output, basis *own, size_t values)
{
    uint64_t size = 1;
    output->shape = indices(in, (uint64_t)output->rank, INT32_MAX);
    for (int32_t i = 0; i < output->rank; i++) require(in, (size *= (uint64_t)output->shape[i]) <= INT32_MAX);
    const size_t cells = how_many(in, 1), scores = whole(in, 1, values - own->first_value);
    output->columns = (int32_t)cells;
    output->cells = indices(in, cells, size);
    for (size_t i = 1; i < cells; i++) require(in, output->cells[i] > output->cells[i - 1]);
    read_loadings(in, own, scores, cells);
}

static void read_output(reader *in, emulator_output *output, recipe *own, size_t values)
{
    static const int32_t only_cell[1] = {0};
    output->name = text(in);
    output->units = text(in);
    own->field.undo = read_undoing(in);
    output->lower = own->field.undo.lower, output->upper = own->field.undo.upper;
    /* Rounded inwards, so that a float never crosses a bound. */
    const float lower = (float)output->lower, upper = (float)output->upper;
    own->float_lower = lower < output->lower ? nextafterf(lower, INFINITY) : lower;
    own->float_upper = upper > output->upper ? nextafterf(upper, -INFINITY) : upper;
    own->field.first_value = whole(in, 0, values - 1);
    output->rank = (int32_t)how_many(in, 0);
    output->columns = 1, output->shape = output->cells = only_cell;
    if (output->rank) read_field(in, output, &own->field, values);
}

static void read_outputs(reader *in, emulator *model, size_t values)
{
    model->nodes = whole(in, 1, MOST_NODES);
    model->node_places = numbers(in, model->nodes, -DBL_MAX);
    model->node_weights = numbers(in, model->nodes, 0);
    model->outputs = whole(in, 1, values);
    model->output = allocate(in, model->outputs, sizeof *model->output);
    model->recipes = allocate(in, model->outputs, sizeof *model->recipes);
    for (size_t j = 0; j < model->outputs; j++) {
        emulator_output *output = model->output + j;
        read_output(in, output, model->recipes + j, values);
        output->first_column = (int32_t)model->columns;
        require(in, (model->columns += (size_t)output->columns) <= INT32_MAX);
        /* Once a transform is undone, the mean depends on the variance. The predictor undoes a scalar's. */
        if (output->rank || in->format == FIRST_FORMAT)
            in->needs_variance = model->needs_variance |= model->recipes[j].field.undo.transform != NO_TRANSFORM;
    }
}

static int32_t *in_order(reader *in, size_t count)
{
    int32_t *values = allocate(in, count, sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = (int32_t)i;
    return values;
}

/* Format 1 is one scaled model, with the outputs in its midst. Having no fingerprint, it is known by its checksum. */
static void read_first_format(reader *in, emulator *model, uint32_t checksum)
{
    part *it = &model->predictor;
    scaled_part *own = &it->as.scaled;
    char *fingerprint = allocate(in, 16, 1);
    snprintf(fingerprint, 16, "crc32-%08lx", (unsigned long)checksum);
    model->fingerprint = fingerprint;
    it->kind = SCALED_PART, it->inputs = model->inputs;
    model->step_inputs = own->owners = in_order(in, model->inputs);
    read_input_scaling(in, own, model->inputs);
    model->scales = own->scales;
    it->values = how_many(in, 1);
    read_value_scaling(in, it);
    read_outputs(in, model, it->values);
    for (size_t j = 0; j < it->values; j++) own->undo[j] = (undoing){NO_TRANSFORM, 0, 1, -INFINITY, INFINITY};
    for (size_t j = 0; j < model->outputs; j++)
        if (!model->output[j].rank) own->undo[model->recipes[j].field.first_value] = model->recipes[j].field.undo;
    read_scaled_inner(in, it, model->inputs);
    settle_tape(it);
}

/* A source comes before its lags, and is not one itself. It has as much history as the longest of them needs. */
static void read_lags(reader *in, emulator *model, size_t forcings)
{
    size_t *starts = model->history_starts = allocate(in, forcings + 1, sizeof *starts);
    model->lags = allocate(in, forcings, sizeof *model->lags);
    for (size_t i = 0; i < forcings; i++) {
        emulator_lag *own = model->lags + i;
        own->source = (int32_t)whole(in, 0, i) - 1; /* Stored from 1. */
        if (own->source < 0) continue;
        require(in, model->lags[own->source].source < 0);
        own->nearest = (int32_t)whole(in, 0, INT32_MAX);
        own->furthest = (int32_t)whole(in, (size_t)own->nearest, INT32_MAX);
        starts[own->source + 1] = (size_t)larger(starts[own->source + 1], (uint64_t)own->furthest);
    }
    for (size_t i = 0; i < forcings; i++) require(in, (starts[i + 1] += starts[i]) <= INT32_MAX);
}

/* Each state is a scalar output, and every input is either a state or a forcing. */
static void read_state(reader *in, emulator *model)
{
    unsigned char *seen = allocate(in, model->inputs, 1);
    model->states = whole(in, 0, model->inputs);
    model->state_outputs = indices(in, model->states, model->outputs);
    model->step_inputs = indices(in, model->inputs, model->inputs);
    for (size_t k = 0; k < model->states; k++) require(in, !model->output[model->state_outputs[k]].rank);
    for (size_t i = 0; i < model->inputs; i++) require(in, !seen[model->step_inputs[i]]++);
    if (!model->states) return;
    model->step_years = whole(in, 1, INT32_MAX);
    read_lags(in, model, model->inputs - model->states);
}

/* How many rows make a tile, if each needs so many doubles. It is 0 if even one is too many. */
static size_t tile_rows(uint64_t doubles)
{
    const uint64_t row_bytes = (doubles + 4 * LINE(float)) * sizeof(double), rows = TILE_BYTES / row_bytes;
    if (row_bytes > EMULATOR_MOST_STACK) return 0;
    return (size_t)(rows > TILE_ROWS ? TILE_ROWS : rows > BLOCK_ROWS ? rows - rows % BLOCK_ROWS : rows ? rows : 1);
}

static void read_emulator(reader *in, emulator *model, uint32_t checksum)
{
    const part *it = &model->predictor;
    model->name = text(in);
    read_inputs(in, model);
    if (in->format == FIRST_FORMAT) {
        read_first_format(in, model, checksum);
    } else {
        model->fingerprint = text(in);
        read_scales(in, model);
        const size_t values = how_many(in, 1);
        read_outputs(in, model, values);
        read_state(in, model);
        read_part(in, &model->predictor, model->inputs, values);
    }
    require(in, !in->left);
    const uint64_t ends = model->inputs + 2 * (uint64_t)it->values;
    model->tile_rows = tile_rows(ends + larger(it->stack, expanding(it->values, 0)));
    model->taped_rows = tile_rows(2 * ends + it->tape + larger(it->stack, expanding(it->values, 1)));
    if (!model->tile_rows) longjmp(in->escape, EMULATOR_TOO_LARGE);
}

int emulator_parse(const unsigned char *contents, size_t size, int format, uint32_t checksum, emulator *model)
{
    reader in = {.at = contents, .left = size, .format = format, .model = model};
    switch (setjmp(in.escape)) {
    case 0: read_emulator(&in, model, checksum); return EMULATOR_OK;
    case EMULATOR_NO_MEMORY: return EMULATOR_NO_MEMORY;
    case EMULATOR_TOO_LARGE: return EMULATOR_TOO_LARGE;
    default: return EMULATOR_DAMAGED;
    }
}
