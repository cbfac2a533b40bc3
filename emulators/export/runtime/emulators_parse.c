/* The contents of a weights file, in the order that native.py writes them.
 *
 * Nothing in them is trusted, even under a valid checksum: every size and index that prediction relies on is checked
 * here, and no allocation is more than a fixed multiple of the bytes that remain.
 */
#include <float.h>
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include "emulators_internal.h"

typedef struct {
    const unsigned char *at;
    size_t left;
    emulator *owner, *model; /* The whole, and the source of it that is being read. */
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
    *block = in->owner->allocations;
    in->owner->allocations = block;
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

/* Stored as (1 + inputs, outputs), with the offsets first. */
static dense layer(reader *in, size_t inputs, size_t outputs, double least, int also_floats)
{
    const unsigned char *bytes = array(in, (uint64_t)(inputs + 1) * outputs, 8);
    double *panels = allocate(in, (uint64_t)(inputs + 1) * PADDED(double, outputs), sizeof(double));
    float *floats = also_floats ? allocate(in, (uint64_t)(inputs + 1) * PADDED(float, outputs), sizeof(float)) : NULL;
    for (size_t k = 0; k <= inputs; k++)
        for (size_t j = 0; j < outputs; j++, bytes += 8) {
            const double value = double_at(in, bytes, least, DBL_MAX);
            panels[panel_place(LINE(double), inputs, k, j)] = value;
            if (floats) floats[panel_place(LINE(float), inputs, k, j)] = fabs(value) < FLT_MIN ? 0 : (float)value;
        }
    return (dense){inputs, outputs, panels, floats};
}

static dense matrix(reader *in, size_t inputs, size_t outputs) { return layer(in, inputs, outputs, -DBL_MAX, 0); }

static squares read_squares(reader *in, size_t most_inputs)
{
    squares form = {how_many(in, 0), NULL};
    form.bands = allocate(in, form.count, sizeof *form.bands);
    for (size_t i = 0; i < form.count; i++) {
        const size_t inputs = whole(in, 0, most_inputs);
        form.bands[i] = matrix(in, inputs, whole(in, 1, BAND));
    }
    return form;
}

static size_t read_linear(reader *in, linear_part *own)
{
    own->mean = matrix(in, in->model->features, in->model->values);
    own->variance = numbers(in, in->model->values, 0);
    return in->model->values;
}

static size_t read_gp(reader *in, gp_part *own)
{
    const size_t inputs = in->model->features;
    own->kernel = (int)whole(in, MATERN52, RBF);
    own->runs = how_many(in, 1);
    own->count = whole(in, 0, in->model->values);
    own->processes = allocate(in, own->count, sizeof *own->processes);
    for (process *one = own->processes; one < own->processes + own->count; one++) {
        one->output = whole(in, one == own->processes ? 0 : one[-1].output + 1, in->model->values - 1);
        one->amplitude = number(in, 0, DBL_MAX);
        one->nugget = number(in, 0, DBL_MAX);
        one->metric = numbers(in, inputs, 0);
        one->distances = matrix(in, inputs + 1, own->runs);
        one->mean = matrix(in, own->runs + inputs, 1);
        one->explained = read_squares(in, own->runs);
        one->trend = read_squares(in, own->runs + inputs);
    }
    return own->runs + 2 * inputs;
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
        own->layers[i] = layer(in, i ? (size_t)widths[i - 1] : net->inputs, (size_t)widths[i], -DBL_MAX, 1);
}

static uint64_t read_net(reader *in, net_part *own)
{
    const size_t values = in->model->values;
    own->inputs = own->widest = in->model->features;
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
    }
    own->middle = numbers(in, own->inputs, -DBL_MAX);
    own->gain = numbers(in, own->inputs, -DBL_MAX);
    own->factors = numbers(in, 3 * (uint64_t)values, 0);
    own->members = allocate(in, own->count, sizeof *own->members);
    for (size_t m = 0; m < own->count; m++) read_member(in, own, widths, own->members + m);
    return 4 * (uint64_t)values + 2 * (uint64_t)own->widest;
}

/* Children come after their parent, so every walk ends. */
static size_t read_nodes(reader *in, trees_part *own, size_t count)
{
    const unsigned char *features = array(in, count, 4), *thresholds = array(in, count, 4);
    const unsigned char *lefts = array(in, count, 4);
    int32_t leaves = 0;
    own->nodes = allocate(in, count, sizeof *own->nodes);
    for (size_t i = 0; i < count; i++) {
        const uint32_t feature = word_at(features + 4 * i), left = word_at(lefts + 4 * i);
        const float threshold = float_at(in, thresholds + 4 * i, INFINITY);
        require(in, feature < in->model->features && (isinf(threshold) ? left == i : left > i && left < count - 1));
        own->nodes[i] = (node){threshold, (int32_t)feature, (int32_t)left, leaves};
        leaves += left == i;
    }
    return (size_t)leaves;
}

static uint64_t read_trees(reader *in, trees_part *own)
{
    const size_t values = in->model->values, nodes = how_many(in, 1);
    own->forests = how_many(in, 1);
    own->trees = how_many(in, 1);
    own->width = whole(in, 1, values);
    const uint64_t count = (uint64_t)read_nodes(in, own, nodes) * own->width;
    const unsigned char *bytes = array(in, count, 4);
    own->values = allocate(in, count, sizeof *own->values);
    for (size_t i = 0; i < count; i++) own->values[i] = float_at(in, bytes + 4 * i, FLT_MAX);
    own->roots = indices(in, (uint64_t)own->forests * own->trees, nodes);
    own->places = indices(in, values, (uint64_t)own->forests * own->width);
    own->trend = matrix(in, in->model->features, values);
    own->scale = numbers(in, values, 0);
    own->floor = numbers(in, values, 0);
    own->factor = numbers(in, values, 0);
    return 3 * (uint64_t)values + in->model->features;
}

static size_t read_mars(reader *in, mars_part *own)
{
    const size_t values = in->model->values;
    own->terms = whole(in, 1, in->left / values);
    own->degree = whole(in, 1, in->left / values / own->terms);
    const size_t factors = values * own->terms * own->degree;
    own->inputs = indices(in, factors, in->model->features);
    own->hinged = indices(in, factors, 2);
    own->slopes = numbers(in, factors, -DBL_MAX);
    own->offsets = numbers(in, factors, -DBL_MAX);
    own->floor = numbers(in, values, 0);
    own->mean = allocate(in, values, sizeof *own->mean);
    own->leverage = allocate(in, values, sizeof *own->leverage);
    for (size_t j = 0; j < values; j++) {
        own->mean[j] = matrix(in, own->terms, 1);
        own->leverage[j] = read_squares(in, own->terms);
    }
    return own->terms;
}

static uint64_t read_part(reader *in, part *own, size_t last_kind);

static uint64_t read_blend(reader *in, blend_part *own)
{
    uint64_t most = 0;
    own->count = how_many(in, 1);
    own->weights = numbers(in, (uint64_t)own->count * in->model->values, 0);
    own->factor = numbers(in, in->model->values, 0);
    own->parts = allocate(in, own->count, sizeof *own->parts);
    for (size_t i = 0; i < own->count; i++) {
        const uint64_t needed = read_part(in, own->parts + i, BLEND_PART - 1);
        most = needed > most ? needed : most;
    }
    return most + 2 * (uint64_t)in->model->values;
}

/* Returns how many doubles it puts on the stack for each row, short of padding. */
static uint64_t read_part(reader *in, part *own, size_t last_kind)
{
    switch (own->kind = (int)whole(in, 0, last_kind)) {
    case LINEAR_PART: return read_linear(in, &own->as.linear);
    case GP_PART: return read_gp(in, &own->as.gp);
    case NET_PART: return read_net(in, &own->as.net);
    case TREES_PART: return read_trees(in, &own->as.trees);
    case MARS_PART: return read_mars(in, &own->as.mars);
    default: return read_blend(in, &own->as.blend);
    }
}

static void read_inputs(reader *in, emulator *model)
{
    model->inputs = how_many(in, 1);
    model->input = allocate(in, model->inputs, sizeof *model->input);
    for (emulator_input *one = model->input; one < model->input + model->inputs; one++) {
        one->name = text(in);
        one->units = text(in);
        one->lower = number(in, -DBL_MAX, DBL_MAX);
        one->upper = number(in, one->lower, DBL_MAX);
    }
}

static void read_cells(reader *in, emulator_output *output, size_t cells)
{
    uint64_t size = 1;
    for (int32_t i = 0; i < output->rank; i++) require(in, (size *= (uint64_t)output->shape[i]) <= INT32_MAX);
    output->columns = (int32_t)cells;
    output->cells = indices(in, cells, size);
    for (size_t i = 1; i < cells; i++) require(in, output->cells[i] > output->cells[i - 1]);
}

static void add_columns(reader *in, emulator *model, emulator_output *output)
{
    output->first_column = (int32_t)model->columns;
    require(in, (model->columns += (size_t)output->columns) <= INT32_MAX);
}

static void read_field(reader *in, emulator_output *output, recipe *own)
{
    output->shape = indices(in, (uint64_t)output->rank, INT32_MAX);
    const size_t cells = how_many(in, 1), scores = whole(in, 1, in->model->values - own->first_value);
    read_cells(in, output, cells);
    own->mean = matrix(in, scores, cells);
    own->variance = layer(in, scores, cells, 0, 0);
}

static void read_output(reader *in, emulator_output *output, recipe *own)
{
    static const int32_t only_cell[1] = {0};
    output->name = text(in);
    output->units = text(in);
    output->lower = number(in, -INFINITY, DBL_MAX);
    output->upper = number(in, fmax(output->lower, -DBL_MAX), INFINITY);
    /* Rounded inwards, so that a float never crosses a bound. */
    const float lower = (float)output->lower, upper = (float)output->upper;
    own->float_lower = lower < output->lower ? nextafterf(lower, INFINITY) : lower;
    own->float_upper = upper > output->upper ? nextafterf(upper, -INFINITY) : upper;
    own->transform = (int)whole(in, 0, LOGIT_TRANSFORM);
    own->origin = number(in, -DBL_MAX, DBL_MAX);
    own->unit = number(in, 0, DBL_MAX);
    own->first_value = whole(in, 0, in->model->values - 1);
    output->rank = (int32_t)how_many(in, 0);
    output->columns = 1, output->shape = output->cells = only_cell;
    if (output->rank) read_field(in, output, own);
}

static void read_categories(reader *in, emulator *model)
{
    model->categories = allocate(in, model->inputs, sizeof *model->categories);
    for (size_t i = 0; i < model->inputs; i++) {
        category_list *own = model->categories + i;
        own->features = 1;
        if (model->scales[i] == CATEGORY_SCALE) {
            own->count = how_many(in, 1);
            own->names = allocate(in, own->count, sizeof *own->names);
            for (size_t k = 0; k < own->count; k++) own->names[k] = text(in);
            own->features = whole(in, 1, own->count);
            own->marked = indices(in, own->features, own->count);
        }
        model->features += own->features;
    }
}

static affine read_affine(reader *in, size_t inputs, size_t outputs, double least)
{
    return (affine){inputs, outputs, numbers(in, (uint64_t)(inputs + 1) * outputs, least)};
}

/* Returns how many doubles they put on the stack for each row. */
static uint64_t read_budgets(reader *in, budgets *own)
{
    if (in->left < 4 || word_at(in->at) != BUDGETS_MARK) return 0;
    take(in, 1, 4);
    own->count = whole(in, 1, in->model->values);
    own->inputs = whole(in, 0, in->model->inputs);
    own->clips = whole(in, 0, own->count);
    own->value = indices(in, own->count, in->model->values);
    own->input = indices(in, own->inputs, in->model->inputs);
    own->lower = allocate(in, own->count, sizeof(double));
    own->upper = allocate(in, own->count, sizeof(double));
    for (size_t k = 0; k < own->count; k++) {
        own->lower[k] = number(in, -INFINITY, DBL_MAX);
        own->upper[k] = number(in, own->lower[k], INFINITY);
    }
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
    return 3 * (uint64_t)size;
}

static void read_fitted(reader *in, emulator *model)
{
    in->model = model;
    model->scales = indices(in, model->inputs, CATEGORY_SCALE + 1);
    read_categories(in, model);
    model->input_centre = numbers(in, model->inputs, -DBL_MAX);
    model->input_gain = numbers(in, model->inputs, 0);
    model->values = how_many(in, 1);
    model->centre = numbers(in, model->values, -DBL_MAX);
    model->scale = numbers(in, model->values, 0);
    model->nodes = whole(in, 1, MOST_NODES);
    model->node_places = numbers(in, model->nodes, -DBL_MAX);
    model->node_weights = numbers(in, model->nodes, 0);
    model->outputs = whole(in, 1, model->values);
    model->output = allocate(in, model->outputs, sizeof *model->output);
    model->recipes = allocate(in, model->outputs, sizeof *model->recipes);
    for (size_t j = 0; j < model->outputs; j++) {
        read_output(in, model->output + j, model->recipes + j);
        add_columns(in, model, model->output + j);
        model->needs_variance |= model->recipes[j].transform != NO_TRANSFORM;
    }
    const uint64_t closing = read_budgets(in, &model->budgets);
    const uint64_t predicting = read_part(in, &model->predictor, BLEND_PART);
    const uint64_t expanding = 2 * (uint64_t)model->values + 3 * CELLS_AT_ONCE, padding = 4 * LINE(float);
    const uint64_t doubles = model->features + 2 * (uint64_t)model->values + closing + padding;
    const uint64_t row_bytes = (doubles + (predicting > expanding ? predicting : expanding)) * sizeof(double);
    if (row_bytes > EMULATOR_MOST_STACK) longjmp(in->escape, EMULATOR_TOO_LARGE);
    const size_t rows = (size_t)(TILE_BYTES / row_bytes);
    model->tile_rows = rows > TILE_ROWS ? TILE_ROWS : rows > BLOCK_ROWS ? rows - rows % BLOCK_ROWS : rows ? rows : 1;
}

/* Each output is described as one of a source's, and every column must be filled just once. */
static void read_combined(reader *in, emulator *model)
{
    const size_t count = how_many(in, 1);
    emulator *sources = allocate(in, count, sizeof *sources);
    model->tile_rows = TILE_ROWS;
    for (emulator *source = sources; source < sources + count; source++) {
        source->name = text(in);
        read_inputs(in, source);
        read_fitted(in, source);
        if (source->tile_rows < model->tile_rows) model->tile_rows = source->tile_rows;
    }
    model->outputs = how_many(in, 1);
    model->output = allocate(in, model->outputs, sizeof *model->output);
    for (emulator_output *output = model->output; output < model->output + model->outputs; output++) {
        const emulator *source = sources + whole(in, 0, count - 1);
        *output = source->output[whole(in, 0, source->outputs - 1)];
        read_cells(in, output, how_many(in, 1));
        add_columns(in, model, output);
    }
    unsigned char *filled = allocate(in, model->columns, 1);
    model->components = how_many(in, 1);
    model->component = allocate(in, model->components, sizeof *model->component);
    for (component *own = model->component; own < model->component + model->components; own++) {
        own->source = sources + whole(in, 0, count - 1);
        own->inputs = indices(in, own->source->inputs, model->inputs);
        own->columns = indices(in, own->source->columns, model->columns + 1); /* Stored from 1. */
        for (size_t j = 0; j < own->source->columns; j++)
            if (--own->columns[j] >= 0) require(in, !filled[own->columns[j]]++);
    }
    require(in, !memchr(filled, 0, model->columns));
}

static void read_emulator(reader *in, emulator *model)
{
    model->name = text(in);
    read_inputs(in, model);
    /* A combined one has no scales: their array is empty. */
    if (in->left >= 4 && !word_at(in->at)) {
        take(in, 1, 4);
        read_combined(in, model);
    } else
        read_fitted(in, model);
    require(in, !in->left);
}

int emulator_parse(const unsigned char *contents, size_t size, emulator *model)
{
    reader in = {.at = contents, .left = size, .owner = model};
    switch (setjmp(in.escape)) {
    case 0: read_emulator(&in, model); return EMULATOR_OK;
    case EMULATOR_NO_MEMORY: return EMULATOR_NO_MEMORY;
    case EMULATOR_TOO_LARGE: return EMULATOR_TOO_LARGE;
    default: return EMULATOR_DAMAGED;
    }
}
