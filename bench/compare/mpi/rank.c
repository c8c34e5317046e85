// Open MPI's side of the collectives' benchmark. Rank 0 reads lines of OPERATION BYTES CALLS, and answers each with the
// nanoseconds that the calls took. One more call is checked.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_BYTES = 64 << 20, BROADCAST = 0, ALL_REDUCE, END };

static float *data;
static int rank;

static void call(int operation, int count) {
  if (operation == BROADCAST) {
    MPI_Bcast(data, count, MPI_FLOAT, 0, MPI_COMM_WORLD);
  } else {
    MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
}

static void check(int operation, int count) {
  for (int i = 0; i < count; i++) data[i] = i % 1000 + rank;
  call(operation, count);
  for (int i = 0; i < count; i++) {
    if (data[i] != (operation == BROADCAST ? i % 1000 : 2 * (i % 1000) + 1)) MPI_Abort(MPI_COMM_WORLD, 1);
  }
}

// A waiting rank would spin, and take a core from the other contestants.
static void await_order(int order[3]) {
  char name[32];
  if (rank == 0) order[0] = scanf("%31s %d %d", name, &order[1], &order[2]) != 3 ? END : strcmp(name, "broadcast") ? ALL_REDUCE : BROADCAST;
  MPI_Request request;
  MPI_Ibcast(order, 3, MPI_INT, 0, MPI_COMM_WORLD, &request);
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), !done;) usleep(20000);
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  data = calloc(MAX_BYTES, 1);
  setlinebuf(stdout);
  if (rank == 0) puts("joined");
  for (int order[3]; await_order(order), order[0] != END;) {
    int count = order[1] / sizeof *data;
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int i = 0; i < order[2]; i++) call(order[0], count);
    MPI_Barrier(MPI_COMM_WORLD);
    double took = MPI_Wtime() - start;
    check(order[0], count);
    if (rank == 0) printf("%.0f\n", took * 1e9);
  }
  return MPI_Finalize();
}
