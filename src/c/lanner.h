/* lanner's C API. docs/c.md lists the parameters, and the fields of the JSON results.
 *
 * Every type is opaque and every setting has a name, so a program built against one version runs
 * with all later ones. Text is UTF-8. A function that frees takes NULL, and handles may be freed in
 * any order. A function that fails sets its output handle to NULL. */

#ifndef LANNER_H
#define LANNER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lanner_params lanner_params; /* named settings and inputs, for any call */
typedef struct lanner_model lanner_model;   /* any number of threads may share one */
typedef struct lanner_stream lanner_stream; /* a running request, for one thread at a time */
typedef struct lanner_event lanner_event;   /* a piece of an answer */
typedef struct lanner_result lanner_result; /* all that a call gave */

/* Treat a status that you do not know as LANNER_FAILED. */
typedef int lanner_status;
enum {
  LANNER_OK = 0,
  LANNER_FAILED = 1,          /* a file, the network or the device */
  LANNER_INVALID_REQUEST = 2, /* an argument or a parameter */
  LANNER_PROMPT_TOO_LONG = 3,
  LANNER_OUT_OF_MEMORY = 4,
  LANNER_OVERLOADED = 5, /* the queue is full; try again later */
  LANNER_CANCELLED = 6,
  LANNER_TIMED_OUT = 7, /* not an error: the stream goes on */
  LANNER_ENDED = 8      /* not an error: the stream has no more events */
};

/* Such as "0.1.0". */
const char* lanner_version(void);
/* The cause of this thread's latest error. Valid until its next one. */
const char* lanner_last_error(void);

/* ---- The log ---- */

enum { LANNER_LOG_INFO = 1, LANNER_LOG_WARNING = 2, LANNER_LOG_ERROR = 3 };

/* `message` is one line, without its newline, and is valid during the call. Calls come one at a
 * time, on whichever thread logs. That may be a model's own, so return quickly, and do not wait for
 * a model. It must not throw. */
typedef void (*lanner_log_callback)(int level, const char* message, void* user_data);

/* Sends the whole process's log lines to `callback`, or for NULL to standard error again. Once this
 * has returned LANNER_OK, the earlier callback is not running and will not be called. */
lanner_status lanner_set_log_callback(lanner_log_callback callback, void* user_data);

/* ---- Parameters ----
 * Setters copy their arguments and replace an earlier value. If one fails, the call that is given
 * the parameters reports it. */

/* NULL if memory has run out. */
lanner_params* lanner_params_new(void);
void lanner_params_free(lanner_params* params);

void lanner_params_set_string(lanner_params* params, const char* name, const char* value);
void lanner_params_set_integer(lanner_params* params, const char* name, int64_t value);
void lanner_params_set_number(lanner_params* params, const char* name, double value);
void lanner_params_set_flag(lanner_params* params, const char* name, int value);
void lanner_params_set_tokens(lanner_params* params, const char* name, const int32_t* tokens,
                              size_t count);
/* Any value; "null" unsets it. */
void lanner_params_set_json(lanner_params* params, const char* name, const char* json);
/* Appends to the list of that name. */
void lanner_params_add_string(lanner_params* params, const char* name, const char* value);
/* Appends to the list "messages". */
void lanner_params_add_message(lanner_params* params, const char* role, const char* content);
/* The bytes of a JPEG, PNG or WebP file. The next message that is added shows it, before its text.
 * With "messages" as JSON, images fill its {"type": "image"} parts, in order. */
void lanner_params_add_image(lanner_params* params, const void* file, size_t size);

/* Makes the calls that are given these parameters, now or later, return LANNER_CANCELLED. Any
 * thread or signal handler may call it. */
void lanner_params_cancel(lanner_params* params);

/* ---- Models ---- */

/* `name` is a Hugging Face id, a folder or a GGUF file. `options` may be NULL. */
lanner_status lanner_load(const char* name, const lanner_params* options, lanner_model** model);
/* Its memory is released once its streams are freed too. */
void lanner_model_free(lanner_model* model);
/* The result's JSON describes the model and its device. */
lanner_status lanner_model_info(lanner_model* model, lanner_result** result);

/* Turns "prompt" or "messages" into the result's tokens. */
lanner_status lanner_tokenize(lanner_model* model, const lanner_params* request,
                              lanner_result** result);
/* Turns "tokens" into the result's text. */
lanner_status lanner_detokenize(lanner_model* model, const lanner_params* request,
                                lanner_result** result);
/* The result's floats have a row for each of "input". */
lanner_status lanner_embed(lanner_model* model, const lanner_params* request,
                           lanner_result** result);
/* The result's floats score each of "documents" against "query". */
lanner_status lanner_rerank(lanner_model* model, const lanner_params* request,
                            lanner_result** result);

/* ---- Generation ---- */

/* Return 0 to go on, or anything else to cancel. It must not throw. */
typedef int (*lanner_callback)(const lanner_event* event, void* user_data);

/* Answers "messages", or continues "prompt", and calls `callback` on this thread with each event.
 * `callback` and `result` may be NULL. */
lanner_status lanner_generate(lanner_model* model, const lanner_params* request,
                              lanner_callback callback, void* user_data, lanner_result** result);

/* Checks the request, starts it and returns. Requests that run at the same time are batched. */
lanner_status lanner_submit(lanner_model* model, const lanner_params* request,
                            lanner_stream** stream);
/* Gives the next event, which is valid until the stream is read again or freed; or returns
 * LANNER_TIMED_OUT or LANNER_ENDED. A negative timeout never passes. */
lanner_status lanner_stream_next(lanner_stream* stream, int timeout_ms, const lanner_event** event);
/* Skips the remaining events and gives the whole answer, or returns LANNER_TIMED_OUT. */
lanner_status lanner_stream_result(lanner_stream* stream, int timeout_ms, lanner_result** result);
/* Unfinished choices finish at once, as "cancelled". Any thread may call it. */
void lanner_stream_cancel(lanner_stream* stream);
/* Cancels what is unfinished. */
void lanner_stream_free(lanner_stream* stream);

/* Ignore a kind that you do not know. */
enum {
  LANNER_EVENT_TEXT = 1,         /* more of the answer, in whole characters */
  LANNER_EVENT_REASONING = 2,    /* more of the reasoning before it */
  LANNER_EVENT_TOOL_CALL = 3,    /* begins a call; the text is the function's name */
  LANNER_EVENT_ARGUMENTS = 4,    /* more of that call's JSON */
  LANNER_EVENT_TOKEN = 5,        /* a token, before the text that it completes */
  LANNER_EVENT_PROMPT_TOKEN = 6, /* a scored token of the prompt */
  LANNER_EVENT_FINISH = 7        /* once for each choice; the text is the reason */
};

int lanner_event_kind(const lanner_event* event);
/* From 0 to "n" - 1. */
int lanner_event_choice(const lanner_event* event);
/* Ends with a zero byte, and may hold others; `size` may be NULL. */
const char* lanner_event_text(const lanner_event* event, size_t* size);
/* -1 unless the event is a token. */
int32_t lanner_event_token(const lanner_event* event);
/* The whole event, with its logprobs. NULL if memory has run out. */
const char* lanner_event_json(const lanner_event* event);

/* ---- Results ----
 * What these return belongs to the result, and is empty if the call gives no such thing. Of
 * several choices, the text and the tokens are the first's. Any size pointer may be NULL. */

const char* lanner_result_text(const lanner_result* result, size_t* size);
const int32_t* lanner_result_tokens(const lanner_result* result, size_t* count);
const float* lanner_result_floats(const lanner_result* result, size_t* rows, size_t* width);
const char* lanner_result_json(const lanner_result* result);
void lanner_result_free(lanner_result* result);

/* The `lanner` command, which returns its exit status. It may change the process's locale and
 * signal handlers. */
int lanner_main(int argc, char** argv);

#ifdef __cplusplus
}
#endif

#endif
