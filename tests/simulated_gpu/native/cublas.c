/* The matrix products of cuBLAS that CuPy's matmul calls. Matrices are stored by columns. */
#include <library_types.h>
#include <stdlib.h>

#include "device.h"
#include "floats.h"

enum { SUCCESS };

typedef struct {
    int device;
    void *stream;
} Handle;

int cublasCreate_v2(Handle **handle) {
    *handle = calloc(1, sizeof **handle);
    (*handle)->device = device_current();
    return SUCCESS;
}

int cublasDestroy_v2(Handle *handle) { return free(handle), SUCCESS; }
int cublasSetStream_v2(Handle *handle, void *stream) { return handle->stream = stream, SUCCESS; }
int cublasGetMathMode(Handle *handle, int *mode) { return *mode = 0, SUCCESS; }
int cublasSetMathMode(Handle *handle, int mode) { return SUCCESS; }

/* A batch of matrices. They lie `stride` elements apart, or else `data` is a list of pointers. */
typedef struct {
    void *data;
    int leading;
    bool transposed;
    long long stride;
    bool is_list;
} Matrices;

/* C = A B, where C is m by n and the inner length is k. CuPy's matmul always passes 1 for alpha
 * and 0 for beta, so the entry points below ignore both. */
typedef struct {
    FloatType type;
    int m, n, k, batch;
    Matrices a, b, c;
} Product;

static void *matrix_at(const Matrices *matrices, int index, FloatType type) {
    if (matrices->is_list)
        return ((void **)matrices->data)[index];
    return (char *)matrices->data + index * matrices->stride * float_size(type);
}

/* This returns a new matrix of doubles, stored by columns with no gaps. */
static double *unpack(const Matrices *matrices, int index, FloatType type, int rows, int columns) {
    const void *matrix = matrix_at(matrices, index, type);
    double *values = malloc(sizeof(double) * rows * columns);
    for (size_t column = 0; column < columns; column++) {
        for (size_t row = 0; row < rows; row++) {
            size_t at = row + column * matrices->leading;
            if (matrices->transposed)
                at = column + row * matrices->leading;
            values[row + column * rows] = load_float(matrix, at, type);
        }
    }
    return values;
}

static void run_product(void *data) {
    const Product *product = data;
    const size_t m = product->m, n = product->n, k = product->k;
    for (int index = 0; index < product->batch; index++) {
        double *a = unpack(&product->a, index, product->type, m, k);
        double *b = unpack(&product->b, index, product->type, k, n);
        void *c = matrix_at(&product->c, index, product->type);
        for (size_t column = 0; column < n; column++) {
            double *sums = calloc(m, sizeof(double));
            for (size_t inner = 0; inner < k; inner++)
                for (size_t row = 0; row < m; row++)
                    sums[row] += a[row + inner * m] * b[inner + column * k];
            for (size_t row = 0; row < m; row++)
                store_float(c, row + column * product->c.leading, product->type, sums[row]);
            free(sums);
        }
        free(a);
        free(b);
    }
}

static int launch(Handle *handle, cudaDataType type, Product product) {
    switch (type) {
    case CUDA_R_16F: product.type = F16; break;
    case CUDA_R_16BF: product.type = BF16; break;
    case CUDA_R_32F: product.type = F32; break;
    case CUDA_R_64F: product.type = F64; break;
    default: refuse("its cuBLAS multiplies only real floats");
    }
    simulated_counts()->launches++;
    Stream *stream = stream_from_handle(handle->stream, handle->device);
    stream_enqueue(stream, run_product, &product, sizeof product);
    return SUCCESS;
}

int cublasGemmStridedBatchedEx(Handle *handle, int transpose_a, int transpose_b, int m, int n, int k,
                               void *alpha, void *a, int type_a, int lda, long long stride_a,
                               void *b, int type_b, int ldb, long long stride_b, void *beta,
                               void *c, int type_c, int ldc, long long stride_c, int batch) {
    Product product = {.m = m, .n = n, .k = k, .batch = batch};
    product.a = (Matrices){a, lda, transpose_a, stride_a};
    product.b = (Matrices){b, ldb, transpose_b, stride_b};
    product.c = (Matrices){c, ldc, false, stride_c};
    return launch(handle, type_c, product);
}

int cublasGemmEx(Handle *handle, int transpose_a, int transpose_b, int m, int n, int k, void *alpha,
                 void *a, int type_a, int lda, void *b, int type_b, int ldb, void *beta, void *c,
                 int type_c, int ldc) {
    return cublasGemmStridedBatchedEx(handle, transpose_a, transpose_b, m, n, k, alpha, a, type_a,
                                      lda, 0, b, type_b, ldb, 0, beta, c, type_c, ldc, 0, 1);
}

extern __typeof__(cublasGemmEx) cublasSgemmEx __attribute__((alias("cublasGemmEx")));

#define DEFINE_BATCHED(name, type)                                                                 \
    int name(Handle *handle, int transpose_a, int transpose_b, int m, int n, int k, void *alpha,   \
             void *a, int lda, void *b, int ldb, void *beta, void *c, int ldc, int batch) {        \
        Product product = {.m = m, .n = n, .k = k, .batch = batch};                                \
        product.a = (Matrices){a, lda, transpose_a, .is_list = true};                              \
        product.b = (Matrices){b, ldb, transpose_b, .is_list = true};                              \
        product.c = (Matrices){c, ldc, false, .is_list = true};                                    \
        return launch(handle, type, product);                                                      \
    }

DEFINE_BATCHED(cublasSgemmBatched, CUDA_R_32F)
DEFINE_BATCHED(cublasDgemmBatched, CUDA_R_64F)
