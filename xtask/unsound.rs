//! Programs that would race or use freed memory. Each marked line must give that error.
#![allow(unused)]

use cudarc::driver::{CudaStream, DevicePtrMut};
use device_cache::cudarc::TypedBuffer;
use device_cache::{Buffer, Instance};
use numa_host::{PinnedBuffer, PinnedCache, ReadGuard, ViewMut, WriteGuard};

fn write_while_reading(buffer: &mut PinnedBuffer<u8>) {
    let reading = buffer.read().unwrap();
    buffer.write(); //~ E0502
    reading.get(0);
}

fn drop_while_reading(buffer: PinnedBuffer<u8>) {
    let reading = buffer.read().unwrap();
    drop(buffer); //~ E0505
    reading.get(0);
}

fn view_while_writing(buffer: &mut PinnedBuffer<u8>) {
    let writing = buffer.write().unwrap();
    buffer.as_view(); //~ E0502
    drop(writing);
}

fn iterate_after_the_guard(reading: ReadGuard<'_, u8>) {
    let mut elements = reading.iter();
    drop(reading); //~ E0505
    elements.next();
}

fn copy_a_writable_view(view: ViewMut<'_, u8>) {
    drop((view, view)); //~ E0382
}

fn get_a_slice<'a>(reading: &'a ReadGuard<'_, u8>) -> &'a [u8] {
    reading //~ E0308
}

fn swap_guards<'a>(writing: &mut WriteGuard<'a, u8>, reading: &mut ReadGuard<'a, u8>) {
    std::mem::swap(&mut **writing, reading) //~ E0596
}

fn pin_a_type_with_invalid_values(cache: &PinnedCache) {
    cache.alloc::<bool>(1); //~ E0277
}

fn write_what_others_read(mut shared: ipc_memory::Shared, mut imported: ipc_memory::Imported) {
    shared.fill(0); //~ E0596
    imported.fill(0); //~ E0596
}

fn write_through_a_shared_reference(buffer: &Buffer, graph: &graph_pool::Graph, on: &Instance) {
    buffer.fill(0); //~ E0596
    graph.launch(on); //~ E0596
}

fn retain_a_borrow(capture: &graph_pool::Capture) {
    let value = 0;
    capture.retain(&value); //~ E0597
}

fn keep_scratch_beyond_its_instance(instance: Instance) {
    let scratch = instance.scratch(8);
    drop(instance); //~ E0505
    drop(scratch);
}

fn drop_under_a_view(buffer: TypedBuffer<u8>) {
    let view = buffer.as_view();
    drop(buffer); //~ E0505
    drop(view);
}

fn read_under_a_writable_view(mut buffer: TypedBuffer<u8>) {
    let view = buffer.slice_mut(..);
    buffer.download(); //~ E0502
    drop(view);
}

fn free_a_block_behind_its_owner(cache: &device_cache::DeviceCache, instance: &Instance) {
    cache.raw_blocks(); //~ E0624
    cache.pool(); //~ E0624
    instance.timeline(); //~ E0624
}

fn copy_to_any_address<D: DevicePtrMut<u8>>(buffer: &PinnedBuffer<u8>, stream: &std::sync::Arc<CudaStream>, mut to: D) {
    buffer.upload_to(stream, &mut to); //~ E0277
}

fn move_to_another_thread() {
    fn send<T: Send>() {}
    send::<gpu_sys::Capture>(); //~ E0277
    send::<graph_pool::Capture>(); //~ E0277
    send::<device_cache::CurrentGuard>(); //~ E0277
    send::<device_cache::TagGuard>(); //~ E0277
}

fn use_a_buffer_across_a_sleep(mut region: gpu_sleep::Region<Buffer>) {
    let buffer = region.contents().unwrap();
    region.sleep(); //~ E0502
    buffer.download(0, &mut [0]);
}

fn put_a_shared_buffer_to_sleep(cache: &device_cache::DeviceCache, shared: std::sync::Arc<Buffer>) {
    gpu_sleep::Region::of_whole(cache, shared); //~ E0277
}

fn let_cudarc_in(cache: &device_cache::DeviceCache, pinned: &PinnedCache, stream: &std::sync::Arc<CudaStream>) {
    cache.adopt(stream); //~ E0133
    pinned.adopt(stream); //~ E0133
}

fn name_an_instances_stream_to_cudarc(instance: &Instance, stream: &CudaStream) {
    instance.as_cudarc(stream.context()); //~ E0133
}

fn resize_under_a_view(buffer: &mut TypedBuffer<u8>) {
    let view = buffer.as_view();
    buffer.resize(0); //~ E0502
    view.len();
}

fn read_the_whole_while_it_is_split(buffer: &mut TypedBuffer<u8>) {
    let parts = buffer.split_at_mut(1).unwrap();
    buffer.as_view(); //~ E0502
    drop(parts);
}

fn cast_to_a_type_with_invalid_values(buffer: Buffer) {
    buffer.into_typed::<bool>(); //~ E0277
}

fn write_an_imported_view(imported: &ipc_memory::Imported, source: &PinnedBuffer<u8>, on: &Instance) {
    source.upload_to(on, &mut imported.view::<u8>().unwrap()); //~ E0277
}
