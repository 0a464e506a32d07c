// vramp: a stream-aware caching allocator for CUDA. Link with -lvramp.
//
// Any thread may call any function. A stream that is passed must be alive during the call, unless
// the function says otherwise. Callbacks must not throw.
// In a forked child, frees do nothing and other calls fail.
//
// This file is generated. To renew it: VRAMP_BLESS=1 cargo test -p vramp-c header

#ifndef VRAMP_H
#define VRAMP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A region that exists keeps its backup, and a new one has it on the host.
#define VRAMP_BACKUP_DEFAULT 0

// The bytes go to host memory on the device's NUMA node.
#define VRAMP_BACKUP_HOST 1

// They go to a file with no name.
#define VRAMP_BACKUP_FILE 2

// They are lost, and the blocks hold zeros afterwards.
#define VRAMP_BACKUP_NONE 3

// How a call ended. Later versions may add codes.
typedef enum vramp_status {
  // It succeeded.
  VRAMP_STATUS_OK = 0,
  // Neither the cache nor the device has room, within the limit.
  VRAMP_STATUS_OUT_OF_MEMORY = 1,
  // An argument or a setting is wrong.
  VRAMP_STATUS_INVALID_ARGUMENT = 2,
  // There is no driver, or no such device.
  VRAMP_STATUS_NO_DEVICE = 3,
  // The pointer is not that of a live block.
  VRAMP_STATUS_UNKNOWN_POINTER = 4,
  // A graph capture is in the way, or is broken.
  VRAMP_STATUS_CAPTURE = 5,
  // Something still uses the stream, the pool or the settings.
  VRAMP_STATUS_IN_USE = 6,
  // The driver or the strategy cannot do that.
  VRAMP_STATUS_UNSUPPORTED = 7,
  // This is a forked child of a process that had started CUDA.
  VRAMP_STATUS_FORKED = 8,
  // A call to the driver, the system or another process failed.
  VRAMP_STATUS_FAILED = 9,
  // The library has a bug.
  VRAMP_STATUS_INTERNAL = 10,
  // The memory is asleep.
  VRAMP_STATUS_ASLEEP = 11,
  // The host's memory or the disk cannot hold a backup.
  VRAMP_STATUS_BACKUP = 12,
} vramp_status;

// What has happened. Later versions may add actions.
typedef enum vramp_action {
  // A block has been allocated.
  VRAMP_ACTION_ALLOCATED = 0,
  // It is being freed.
  VRAMP_ACTION_FREED = 1,
  // No recorded stream uses it any more, and it is about to be reused.
  VRAMP_ACTION_RECYCLED = 2,
  // A page or segment has been got. A lock is held.
  VRAMP_ACTION_RESERVED = 3,
  // It has been returned. A lock is held.
  VRAMP_ACTION_RELEASED = 4,
  // It is about to be returned, and is still there. A lock is held.
  VRAMP_ACTION_RELEASING = 5,
} vramp_action;

// What a part of a segment is doing. Later versions may add states.
typedef enum vramp_block_state {
  // It is cached.
  VRAMP_BLOCK_STATE_IDLE = 0,
  // It is a live block.
  VRAMP_BLOCK_STATE_LIVE = 1,
  // It is freed, and another stream may still use it.
  VRAMP_BLOCK_STATE_PENDING = 2,
} vramp_block_state;

// What CUDA's stream handles point to.
typedef struct CUstream_st CUstream_st;

// The blocks that were live in a pool at one moment, without their contents.
typedef struct vramp_layout vramp_layout;

// A `CUstream` or `cudaStream_t`.
typedef struct CUstream_st *CUstream;

// Names a pool on one device. The caller chooses it. Zeros stand for the cache itself, and a
// `first` of all ones is reserved.
typedef struct vramp_pool_id {
  // One half of the name.
  uint64_t first;
  // The other.
  uint64_t second;
} vramp_pool_id;

// A live block. Later versions may add fields at the end.
typedef struct vramp_block {
  // The pointer that was returned.
  void *ptr;
  // The bytes that were asked for.
  size_t size;
  // The bytes that it occupies.
  size_t capacity;
  // The device's ordinal.
  int device;
  // The stream that it was allocated on. It may have been destroyed.
  CUstream stream;
  // Its pool, or zeros for the cache.
  struct vramp_pool_id pool;
  // How many of its bytes were placed in host memory, unless it is of a pool. `vramp_unspill` does not lower it.
  size_t spilled_size;
} vramp_block;

// One change to a device's memory. Later versions may add fields at the end.
typedef struct vramp_event {
  // What has happened.
  enum vramp_action action;
  // The device's ordinal.
  int device;
  // The first address.
  void *ptr;
  // The bytes that were asked for, or those of the page.
  size_t size;
  // The stream that it was allocated on. It may have been destroyed.
  CUstream stream;
  // The pool, or zeros for the cache.
  struct vramp_pool_id pool;
  // Whether it is about a mapped page, and not a block or a segment.
  bool is_page;
} vramp_event;

// Is told of each event, on the thread that causes it. While a lock is held it must not call this
// library, or wait for a thread that does.
typedef void (*vramp_observer)(const struct vramp_event *event);

// Is called, with no lock held, before the cache looks beyond a stream's own idle memory. It may
// free blocks.
typedef void (*vramp_reclaimer)(int device);

// Gives `size` bytes of device memory, aligned to 256, or null if it has none.
typedef void *(*vramp_segment_alloc)(void *data, size_t size);

// Takes them back. No work uses them any more.
typedef void (*vramp_segment_free)(void *data, void *ptr, size_t size);

// Disposes of a callback's data.
typedef void (*vramp_destructor)(void *data);

// Some addresses. It will never gain a field, since it comes in arrays.
typedef struct vramp_range {
  // The first of them.
  void *ptr;
  // How many they are.
  size_t size;
} vramp_range;

// A quantity that rises and falls. It will never gain a field.
typedef struct vramp_counter {
  // Its value now.
  uint64_t current;
  // Its highest value since the peaks were reset. After calls of several threads have overlapped,
  // that of device blocks may be low by one block, or by 1 MiB, for each thread.
  uint64_t peak;
  // The sum of its rises since the totals were reset.
  uint64_t added;
  // The sum of its falls.
  uint64_t removed;
} vramp_counter;

// How long some calls took, in microseconds. It will never gain a field.
typedef struct vramp_durations {
  // How many they were since the totals were reset.
  uint64_t count;
  // Their sum.
  uint64_t total;
  // The shortest since the peaks were reset, or zero.
  uint64_t min;
  // The longest.
  uint64_t max;
} vramp_durations;

// The statistics of pinned memory. Later versions may add fields at the end.
typedef struct vramp_host_stats {
  // Live blocks.
  struct vramp_counter blocks;
  // The bytes that were asked for them.
  struct vramp_counter requested_bytes;
  // Pinned ranges.
  struct vramp_counter registrations;
  // Their bytes.
  struct vramp_counter pinned_bytes;
  // The calls that pinned memory.
  struct vramp_durations pinning;
  // The calls that unpinned some.
  struct vramp_durations unpinning;
} vramp_host_stats;

// Says whether an allocation on `stream`, by the calling thread, goes to the pool.
typedef bool (*vramp_stream_filter)(void *data, CUstream stream);

// Is shown one live block.
typedef void (*vramp_block_visitor)(void *data, void *ptr, size_t size);

// Is given a handle of `len` bytes, which are valid during the call, and a pointer's offset from
// the address that opening it gives.
typedef void (*vramp_handle_visitor)(void *data, const uint8_t *handle, size_t len, size_t offset);

// Is given the descriptors of `count` pages of `page_size` bytes each. The list is valid during the call.
typedef void (*vramp_page_visitor)(void *data,
                                   const int *descriptors,
                                   size_t count,
                                   size_t page_size);

// How to sleep. All zeros are the defaults. Later versions may add fields at the end.
typedef struct vramp_sleep_options {
  // Whether the pages outside all regions sleep too, with a backup on the host.
  bool everything;
  // Whether a backup on the host stays pinned after waking, for the next sleep.
  bool keep_pinned;
  // Whether no block is backed up this time, whatever its region's backup is.
  bool discard_all;
  // Blocks that are not backed up this time, by the pointers that were returned for them.
  void *const *discarded;
  // How many they are.
  size_t discarded_count;
  // The tags of regions that are not backed up this time.
  const char *const *discarded_tags;
  // How many those are.
  size_t discarded_tag_count;
} vramp_sleep_options;

// A region's figures, summed over the devices. Later versions may add fields at the end.
typedef struct vramp_region_stats {
  // Its tag, or null for the memory outside all regions.
  const char *tag;
  // Whether it sleeps.
  bool is_asleep;
  // The bytes that its live blocks occupy, asleep or not.
  uint64_t allocated_bytes;
  // The device memory that it holds.
  uint64_t reserved_bytes;
  // The device memory that waking needs.
  uint64_t sleeping_bytes;
  // What its backup holds of the host's memory or the disk.
  uint64_t backup_bytes;
} vramp_region_stats;

// Is shown one region, which is valid during the call.
typedef void (*vramp_region_visitor)(void *data, const struct vramp_region_stats *region);

// Writes the line that the calling thread is at into `text`, as a C string of at most `size` bytes.
// No lock is held. An interpreter sets one, since its native stack says nothing of the script.
typedef void (*vramp_line_finder)(char *text, size_t size);

// The memory of some blocks, over the cache and all pools. It will never gain a field.
typedef struct vramp_usage {
  // Live blocks.
  struct vramp_counter blocks;
  // The bytes that were asked for them.
  struct vramp_counter requested_bytes;
  // The bytes that they occupy.
  struct vramp_counter allocated_bytes;
  // Live blocks, and freed ones that a recorded stream may still use.
  struct vramp_counter active_blocks;
  // The bytes that those occupy.
  struct vramp_counter active_bytes;
  // Pages or segments got from the driver.
  struct vramp_counter pages;
  // Their bytes.
  struct vramp_counter reserved_bytes;
} vramp_usage;

// A device's statistics. Later versions may add fields at the end.
typedef struct vramp_stats {
  // All blocks.
  struct vramp_usage all;
  // Those of up to 1 MiB, and the pages that were got for them.
  struct vramp_usage small;
  // The others.
  struct vramp_usage large;
  // How often nothing was left to try but waiting for blocks that other streams still use.
  uint64_t shortages;
  // Requests refused for lack of memory.
  uint64_t refusals;
  // The bytes of pages that are asleep. They are not reserved, but their blocks count as live.
  uint64_t sleeping_bytes;
  // The bytes of pages in host memory, in use or not. The same holds for them.
  uint64_t spilled_bytes;
  // The most of those since the peaks were reset.
  uint64_t peak_spilled_bytes;
} vramp_stats;

// The idle ranges that share a page or a segment with a live block. It will never gain a field.
typedef struct vramp_unreleasable {
  // Those that are kept for blocks of up to 1 MiB.
  uint64_t small_ranges;
  // Their bytes.
  uint64_t small_bytes;
  // The others.
  uint64_t large_ranges;
  // Their bytes.
  uint64_t large_bytes;
} vramp_unreleasable;

// A part of a segment. It will never gain a field, since it comes in arrays.
typedef struct vramp_segment_block {
  // Its first address.
  void *ptr;
  // Its bytes.
  size_t size;
  // The bytes that were asked for, or zero if it is idle.
  size_t requested_size;
  // What it is doing.
  enum vramp_block_state state;
} vramp_segment_block;

// Contiguous reserved memory of one stream and pool. Later versions may add fields at the end.
typedef struct vramp_segment {
  // The device's ordinal.
  int device;
  // Its first address.
  void *ptr;
  // Its bytes.
  size_t size;
  // The stream that has it, or null. It may have been destroyed.
  CUstream stream;
  // The pool, or zeros for the cache.
  struct vramp_pool_id pool;
  // Whether it was got for blocks of up to 1 MiB.
  bool is_small;
  // Whether it is made of mapped pages.
  bool is_mapped;
  // They cover it, in order.
  const struct vramp_segment_block *blocks;
  // How many they are.
  size_t block_count;
  // Unless it is mapped: how many such segments the device had got by then. Otherwise zero.
  uint64_t serial;
  // If it is mapped: the first of the reserved addresses that it lies in. Otherwise null.
  void *reservation;
  // How many those are.
  size_t reservation_size;
  // Whether it is asleep, and so has only its addresses.
  bool is_asleep;
  // The tag of its region, or null.
  const char *region;
  // How many of its bytes are in host memory.
  size_t spilled_size;
} vramp_segment;

// Is shown one segment, which is valid during the call.
typedef void (*vramp_segment_visitor)(void *data, const struct vramp_segment *segment);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The code of this thread's latest failed call. A later success does not clear it.
enum vramp_status vramp_last_status(void);

// Its message, which is valid until this thread's next failed call. It is never null.
const char *vramp_last_error(void);

// Adds settings, written as in `VRAMP_CONF`, which overrides them. Once a device has been used it
// takes only the empty text, which checks that variable.
enum vramp_status vramp_configure(const char *settings);

// Allocates `size` bytes, aligned to 512, for work queued on `stream` from now on.
//
// It returns null for zero bytes, and on failure: see `vramp_last_error`.
void *vramp_malloc(size_t size, int device, CUstream stream);

// As `vramp_malloc`, but a capture that nobody announced gets no pool of its own. It allocates from
// its stream's cached memory, as under PyTorch, whether or not the stream is registered. It is
// no different if the settings need captures announced, or the stream has an L2 access policy window.
void *vramp_malloc_cached(size_t size,
                          int device,
                          CUstream stream);

// Frees a block after the work queued on the stream that it was allocated on, and on those
// recorded for it. It never waits.
//
// The pointer alone decides, so `stream` may have been destroyed. Null does nothing, and neither
// does an unknown pointer, which `vramp_last_error` reports.
void vramp_free(void *ptr, size_t size, int device, CUstream stream);

// As `vramp_free`, with a result.
enum vramp_status vramp_delete(void *ptr);

// Trims every device that has been used.
void vramp_empty_cache(void);

// Returns a device's idle memory to the driver, that of released pools too. If there is any, it
// waits for queued work, at most `max_wait_ms`. During an announced capture it does nothing.
enum vramp_status vramp_trim(int device);

// Waits until the traces that are being recorded have every call so far. A normal exit does so too.
enum vramp_status vramp_flush_recording(void);

// Promises that `stream` lives until it is unregistered, which gives it the fast path.
//
// Registering it again does nothing. The default stream always is registered.
enum vramp_status vramp_register_stream(int device, CUstream stream);

// Takes that back. It fails with `VRAMP_STATUS_IN_USE` while a block or a pool that used the stream
// is alive, and may wait as a trim does. No other thread may use the stream meanwhile.
//
// Once its work has finished, its idle memory goes to a stream that is registered later.
enum vramp_status vramp_unregister_stream(int device, CUstream stream);

// Says that an unregistered stream gets no more work. Call it just before destroying the stream.
//
// Once its work has finished, the next unregistered stream that the library meets takes over its
// memory, in pools too. So no graph may name its freed blocks in the cache after that. Without
// this call, that memory stays idle until a trim or a shortage. It never waits.
enum vramp_status vramp_end_stream(int device, CUstream stream);

// Keeps the block that starts at `ptr` from being reused before the work that `stream`, of `device`,
// has been given by the time of the free. Null does nothing.
enum vramp_status vramp_record_stream(void *ptr,
                                      int device,
                                      CUstream stream);

// Describes the live block that `ptr` points into, in the caller's `size` bytes.
enum vramp_status vramp_find(const void *ptr, struct vramp_block *block, size_t size);

// Never reserves more than `bytes` on the device from now on, over the cache and all pools.
// `SIZE_MAX` lifts that. A `limit` in the settings holds besides.
enum vramp_status vramp_set_limit(int device, size_t bytes);

// Lets work on `accessor` use all memory of `device`, now and later. With a strategy other than
// `paged`, CUDA's own peer access does that. It fails with `VRAMP_STATUS_UNSUPPORTED` if the hardware
// has no such access.
enum vramp_status vramp_allow_peer(int device,
                                   int accessor);

// Sets how many bytes of the device the library leaves free for other code, beyond the setting `headroom`.
enum vramp_status vramp_set_headroom(int device,
                                     size_t bytes);

// Sets the process's one observer, or with null removes it. Calls under way may still use the last.
void vramp_set_observer(vramp_observer observer);

// Sets the process's one reclaimer, in the same way.
void vramp_set_reclaimer(vramp_reclaimer reclaimer);

// Sets whether later blocks are plain memory from `cuMemAlloc`, in pools too, as `cuIpcGetMemHandle`
// needs. Idle memory of the other kind stays until it is switched back, a trim or a shortage.
enum vramp_status vramp_set_plain(int device,
                                  bool is_plain);

// Makes a pool that has not yet allocated get all its memory from `alloc`, in segments of 2 MiB for
// blocks of up to 1 MiB, of 20 MiB for those under 10, and otherwise of a multiple of 2 MiB.
//
// The library never reads, writes or joins a segment, and frees it only after the pool's last user
// has gone. It counts against limits, but need not have memory behind it. The callbacks run on any
// thread, with no lock held. `destroy` may be null, and is also called after a failure.
enum vramp_status vramp_pool_set_source(int device,
                                        struct vramp_pool_id pool,
                                        vramp_segment_alloc alloc,
                                        vramp_segment_free free,
                                        void *data,
                                        vramp_destructor destroy);

// Makes a pool that has not yet allocated give each block a whole segment: of its source, or else of
// plain memory.
enum vramp_status vramp_pool_set_unsplit(int device,
                                         struct vramp_pool_id pool);

// Gives the segment of the live block that `ptr` points into. It fails with
// `VRAMP_STATUS_UNSUPPORTED` if the block lies in mapped pages.
enum vramp_status vramp_find_segment(const void *ptr, struct vramp_range *segment);

// As `vramp_malloc_cached`, at `ptr`. That must be aligned to 512, and the stream must have that much
// idle memory there, in the pool that the allocation goes to.
void *vramp_malloc_at(void *ptr,
                      size_t size,
                      int device,
                      CUstream stream);

// Reserves the addresses of `reservation`, and maps new pages behind the `count` parts of it. They
// become idle memory of `stream` in the pool, or with zeros in the cache. A failure leaves nothing.
//
// So a process can have its blocks where the segments of an earlier one show them.
enum vramp_status vramp_map_at(int device,
                               struct vramp_pool_id pool,
                               CUstream stream,
                               struct vramp_range reservation,
                               const struct vramp_range *parts,
                               size_t count,
                               bool is_small);

// Allocates pinned host memory on the NUMA node nearest `device`. Every device can use it, and
// forked children share it. It is aligned to 512 bytes, and from 4,096 bytes up to that.
//
// It returns null for zero bytes, and on failure: see `vramp_last_error`.
void *vramp_host_malloc(size_t size, int device);

// Frees it after the work of the streams recorded for it. It never waits, and null does nothing.
enum vramp_status vramp_host_free(void *ptr);

// Gives the start and the size of the pinned block that `ptr` points into. Either place may be null.
enum vramp_status vramp_host_find(const void *ptr,
                                  void **start,
                                  size_t *size);

// As `vramp_record_stream`, for the pinned block that `ptr` points into. Call it for each copy that
// may be unfinished at the free. During a capture, the graph keeps the block.
enum vramp_status vramp_host_record_stream(const void *ptr, int device, CUstream stream);

// Unpins all idle host memory. That waits for the whole device, and is refused during a capture.
enum vramp_status vramp_host_trim(void);

// Fills in the statistics of pinned memory, of which the caller has `size` bytes.
enum vramp_status vramp_host_get_stats(struct vramp_host_stats *stats, size_t size);

// Lowers each of their peaks to its present value.
enum vramp_status vramp_host_reset_peaks(void);

// Sets each of their totals to zero.
enum vramp_status vramp_host_reset_totals(void);

// Makes a pool, or adds a user to the one with this id.
//
// A pool's addresses stay valid while it has a user, also after their blocks are freed. A freed
// block is reused only in that pool, and on the stream that it was allocated on. So graphs that
// share a pool and a stream share their scratch, and must not run side by side.
//
// Unregistered streams are an exception, once one of the pool's is found to have been destroyed. From
// then on, when a new one allocates, the idle memory of the others may be released or go to a new
// stream, until they allocate again. A stream keeps its memory if it allocated in a capture, or had
// a live block during an announced one.
enum vramp_status vramp_pool_retain(int device,
                                    struct vramp_pool_id pool);

// Takes away a user. After the last, the pool's memory stays mapped until it is collected, or
// until a trim or a shortage, since other graphs may use its blocks. It never waits.
enum vramp_status vramp_pool_release(int device, struct vramp_pool_id pool);

// As a trim, for the memory of released pools alone.
enum vramp_status vramp_collect_pools(int device);

// The same for one of them. It does nothing for a pool that still has a user, or never had one.
enum vramp_status vramp_pool_collect(int device, struct vramp_pool_id pool);

// Announces a graph capture that is about to begin on `stream`, or has begun. The stream must live
// until `vramp_end_capture`. Each call needs an end of its own, and none routes allocations.
//
// Meanwhile no trim releases anything, and a shortage spares what has been freed since. With
// `reuse:finished` every capture must be announced, or a call to this library may break it.
enum vramp_status vramp_begin_capture(int device, CUstream stream);

// Ends that announcement. Call it after the capture has ended, even if that failed.
enum vramp_status vramp_end_capture(int device, CUstream stream);

// Sets whether allocations in an announced capture read its graph's edges, so that blocks with
// recorded streams are reused sooner. It is off at first. While it is on, the streams of one capture
// must get their work from one thread at a time, since the driver does not lock a graph.
enum vramp_status vramp_set_reads_graph_edges(int device,
                                              bool reads);

// Gives the number of its users, which is zero if there is no such pool.
enum vramp_status vramp_pool_get_users(int device, struct vramp_pool_id pool, uint64_t *users);

// Sets whether a request that the cache has to refuse is tried in this pool.
enum vramp_status vramp_pool_set_lending(int device, struct vramp_pool_id pool, bool lends);

// As `vramp_begin_capture`, until `vramp_pool_end`. Allocations on the stream, and on streams that
// join the capture, come from the pool.
enum vramp_status vramp_pool_begin_capture(int device, struct vramp_pool_id pool, CUstream stream);

// Sends the allocations that `filter` accepts to the pool, until `vramp_pool_end`. Of several
// pools, the one begun last is asked first.
//
// Both callbacks run on any thread. `destroy` may be null, and is also called after a failure.
enum vramp_status vramp_pool_begin_filter(int device,
                                          struct vramp_pool_id pool,
                                          vramp_stream_filter filter,
                                          void *data,
                                          vramp_destructor destroy);

// Ends either. Call it after the capture has ended, even if that failed.
enum vramp_status vramp_pool_end(int device, struct vramp_pool_id pool);

// Shows the live blocks of a pool, or of the cache, in address order, with no lock held.
enum vramp_status vramp_pool_visit_blocks(int device,
                                          struct vramp_pool_id pool,
                                          vramp_block_visitor visit,
                                          void *data);

// Saves which blocks of a pool are live. The layout keeps the pool's memory until it is destroyed.
enum vramp_status vramp_layout_save(int device,
                                    struct vramp_pool_id pool,
                                    struct vramp_layout **layout);

// Frees the pool's blocks that are not in the layout, and makes those that are in it live again.
enum vramp_status vramp_layout_restore(const struct vramp_layout *layout);

// Destroys a layout. Null does nothing.
void vramp_layout_destroy(struct vramp_layout *layout);

// Makes a handle by which another process of this user can map the block that `ptr` points into.
//
// That process sees whole pages, and so neighbouring blocks too. Nothing is ordered or counted:
// keep the block until it has finished with it. The block must lie in mapped pages.
enum vramp_status vramp_share(const void *ptr, vramp_handle_visitor visit, void *data);

// Exports the same pages for a process that lacks this library, and copies descriptors with
// `pidfd_getfd`. They stay open until their pages are released, and must not be closed.
//
// It fails with `VRAMP_STATUS_UNSUPPORTED` if the pages differ in size, or a quarter of the process's
// descriptors are in use.
enum vramp_status vramp_export_pages(const void *ptr,
                                     vramp_page_visitor visit,
                                     void *data);

// Whether any process has opened a handle to this device's memory.
bool vramp_has_receivers(int device);

// Maps the pages of a handle for `device`, while the process that made it lives. Opening one that
// is open gives the same address, and needs a close of its own.
enum vramp_status vramp_open_shared(int device, const uint8_t *handle, size_t len, void **ptr);

// Closes one opening. The last waits for the work that the device has been given, as
// `cudaIpcCloseMemHandle` does, unless with `reuse:finished` or during an announced capture.
//
// The pages stay mapped for the next opening, until their process releases a page or ends.
enum vramp_status vramp_close_shared(void *ptr);

// Makes a region: memory that can be put to sleep, on every device that allocates in it. If it exists
// with the same backup, this does nothing. `folder` is where `VRAMP_BACKUP_FILE` makes its file.
enum vramp_status vramp_region_create(const char *tag,
                                      int backup,
                                      const char *folder);

// Makes the calling thread allocate in that region until `vramp_region_leave`, or with null in none.
// That covers what it gets of pools, unless they have a source or are unsplit. Entries nest.
enum vramp_status vramp_region_enter(const char *tag);

// Ends the calling thread's latest entry.
enum vramp_status vramp_region_leave(void);

// Sets the region of all threads that have entered none. Null stands for no region.
enum vramp_status vramp_region_set_default(const char *tag);

// The tag of the region that the calling thread allocates in, or null. It stays valid.
const char *vramp_region_current(void);

// Waits for the devices, backs up the live blocks of the `count` regions, or with none of all regions,
// and returns their pages to the driver. `options` may be null, and otherwise has `size` bytes.
//
// Until they wake, their blocks may be freed but no work may touch them, and allocating in them fails.
// If a backup finds no room, a capture is open or another process has their memory open, nothing sleeps.
// A process that got pages through `vramp_export_pages` cannot be seen, and keeps the old ones.
enum vramp_status vramp_sleep(const char *const *tags,
                              size_t count,
                              const struct vramp_sleep_options *options,
                              size_t size);

// Gives the `count` regions, or with none all that sleeps, their memory and their bytes back, at the old
// addresses. If a device has no room even after a trim, the message says how much is missing.
enum vramp_status vramp_wake(const char *const *tags,
                             size_t count);

// Gives the host back the backups that were kept pinned: now, or on waking for regions that sleep. The
// tags are as for `vramp_wake`. It waits for the devices.
enum vramp_status vramp_release_backups(const char *const *tags,
                                        size_t count);

// Copies `size` sleeping bytes from `ptr` on to the host's `dst`, out of their backup. It fails with
// `VRAMP_STATUS_UNKNOWN_POINTER` if they are awake or have none.
enum vramp_status vramp_read_backup(const void *ptr,
                                    size_t size,
                                    void *dst);

// Shows each region in the order of their making, and then the memory outside them, with no lock held.
enum vramp_status vramp_visit_regions(vramp_region_visitor visit,
                                      void *data);

// Gives the setting `spill`, which is zero if nothing spills. It opens no device.
enum vramp_status vramp_get_spill_limit(size_t *bytes);

// Marks what the calling thread allocates until `vramp_cold_leave` as seldom read. With the
// setting `spill`, such a block goes to the host as soon as the peak of the other blocks so far leaves no
// room for it. A program that has not reached that peak yet says how many `scratch` bytes it will need
// beside its live blocks. Pools take no notice of it.
enum vramp_status vramp_cold_enter(size_t scratch);

// Ends the calling thread's latest such scope.
enum vramp_status vramp_cold_leave(void);

// Refuses what the calling thread allocates until `vramp_no_spill_leave` rather than spill it, even
// if it is cold. This is for code that looks for the largest size that fits.
enum vramp_status vramp_no_spill_enter(void);

// Ends the calling thread's latest such scope.
enum vramp_status vramp_no_spill_leave(void);

// Moves a device's spilled memory to the device as far as there is room, and gives the bytes that have
// `moved`. Addresses and contents stay. Cold blocks go last, or with `leave_cold` not at all.
//
// If anything is spilled, it waits for the device and trims first, and fails during a capture. Meanwhile
// no thread may queue work on the device's blocks, and no other device may be using them. If the error
// says that a page could not be mapped again, that holds until a later call succeeds.
enum vramp_status vramp_unspill(int device,
                                bool leave_cold,
                                size_t *moved);

// Sets what names the line in the warning about the first spill. With null, the native stack does.
void vramp_set_line_finder(vramp_line_finder finder);

// Fills in a device's statistics, of which the caller has `size` bytes. They are zeros for a device
// that has not been used.
enum vramp_status vramp_get_stats(int device, struct vramp_stats *stats, size_t size);

// Fills in what a trim would leave of a device's idle memory. It takes time linear in the idle ranges.
enum vramp_status vramp_get_unreleasable(int device,
                                         struct vramp_unreleasable *idle);

// Lowers each peak to its present value.
enum vramp_status vramp_reset_peaks(int device);

// Sets each total to zero.
enum vramp_status vramp_reset_totals(int device);

// Gives a size that could probably be allocated now, such as for a workspace.
enum vramp_status vramp_get_room(int device, size_t *bytes);

// Shows all reserved or spilled memory of a device, in address order, with no lock held.
enum vramp_status vramp_visit_segments(int device, vramp_segment_visitor visit, void *data);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* VRAMP_H */
