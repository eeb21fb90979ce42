/* Shares one kernel's tasks between its caller and a pool of helper threads.
 *
 * The caller takes tasks too, and waits only for those that a helper has begun. So on a busy machine, where the
 * helpers come late, a kernel is about as quick as on one thread. The pool helps one caller at a time.
 */
#include "op_kernels.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

/* Waking a thread takes longer than the gap between two kernels, so a waiter polls first. */
#define HELPER_POLLS 500
#define CALLER_POLLS 200000

typedef struct {
    Task *task;
    const void *context;
    Py_ssize_t count;
    _Atomic Py_ssize_t next;
    int seats;         /* how many more helpers may join; under the lock */
    _Atomic int inside; /* how many helpers have joined and not left; changed under the lock */
} Job;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t job_posted = PTHREAD_COND_INITIALIZER, helper_left = PTHREAD_COND_INITIALIZER;
static Job *posted;               /* under the lock */
static int helper_count;          /* under the lock */
static _Atomic unsigned post_count; /* changed under the lock */

static void take_tasks(Job *job) {
    for (Py_ssize_t index; (index = job->next++) < job->count;) job->task(job->context, index);
}

static void *help(void *unused) {
    pthread_mutex_lock(&lock);
    for (;;) {
        while (!posted || !posted->seats) pthread_cond_wait(&job_posted, &lock);
        Job *job = posted;
        unsigned seen = post_count;
        job->seats--, job->inside++;
        pthread_mutex_unlock(&lock);
        take_tasks(job);
        pthread_mutex_lock(&lock);
        job->seats = 0, job->inside--; /* from here on, the job may be gone */
        pthread_cond_broadcast(&helper_left);
        pthread_mutex_unlock(&lock);
        for (int n = 0; n < HELPER_POLLS && post_count == seen; n++) sched_yield();
        pthread_mutex_lock(&lock);
    }
    return NULL;
}

/* If the system refuses a thread, there are fewer. Helpers take no signals. */
static void start_helpers(int wanted) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; helper_count < wanted && !pthread_create(&thread, NULL, help, NULL); helper_count++) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* False if the helpers are busy with another caller's job. */
static bool post(Job *job) {
    pthread_mutex_lock(&lock);
    bool is_free = !posted;
    if (is_free) {
        if (helper_count < job->seats) start_helpers(job->seats);
        posted = job, post_count++;
        pthread_cond_broadcast(&job_posted);
    }
    pthread_mutex_unlock(&lock);
    return is_free;
}

static void withdraw(Job *job) {
    for (int n = 0; n < CALLER_POLLS && job->inside; n++) continue;
    pthread_mutex_lock(&lock);
    posted = NULL;
    while (job->inside) pthread_cond_wait(&helper_left, &lock);
    pthread_mutex_unlock(&lock);
}

void run_tasks(Task *task, const void *context, Py_ssize_t count, int threads) {
    Job job = {task, context, count, .seats = Py_MIN(threads, count) - 1};
    PyThreadState *state = count > 1 ? PyEval_SaveThread() : NULL; /* getting the GIL back can cost more than one task */
    bool is_shared = job.seats > 0 && post(&job);
    take_tasks(&job);
    if (is_shared) withdraw(&job);
    if (state) PyEval_RestoreThread(state);
}

void forget_helpers(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    job_posted = helper_left = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    posted = NULL, helper_count = 0;
}
