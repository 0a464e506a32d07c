//! What only the real driver can show.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::time::Duration;

use cudarc::driver::sys;
use gpu_sys::{DevicePtr, Driver, ErrorKind, Stream};

fn current_context() -> sys::CUcontext {
    let mut context = null_mut();
    unsafe { sys::cuCtxGetCurrent(&mut context) }.result().unwrap();
    context
}

#[test]
fn opening_the_driver_gives_devices_or_a_typed_error() {
    match Driver::cuda() {
        Ok(driver) => assert!(driver.device_count() > 0),
        Err(error) => assert!(matches!(error.kind(), ErrorKind::NoDriver | ErrorKind::NoDevice)),
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_callers_context_is_left_as_it_was() {
    let device = Driver::cuda().unwrap().device(0).unwrap();
    let use_device = || {
        device.new_stream().unwrap().record_event().unwrap();
        device.alloc(256).unwrap().free().unwrap();
        device.probe_mapping().unwrap();
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            use_device();
            assert!(current_context().is_null() && !device.has_foreign_context());
            cudarc::driver::CudaContext::new(0).unwrap().bind_to_thread().unwrap();
            assert!(!device.has_foreign_context());

            let other = cudarc::driver::CudaContext::new_non_primary(0, 0).unwrap();
            other.bind_to_thread().unwrap();
            use_device();
            assert_eq!(current_context(), other.cu_ctx());
            assert!(device.has_foreign_context());
            let foreign = other.new_stream().unwrap();
            let raw = gpu_sys::RawStream::from_ptr(foreign.cu_stream().cast());
            let refusal = unsafe { device.borrow_stream(raw) }.unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::InvalidArgument);
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn waits_and_events_cover_a_separate_context_until_it_is_destroyed() {
    let device = Driver::cuda().unwrap().device(0).unwrap();
    let memory = device.alloc(256).unwrap();
    let waits: [&dyn Fn(&Stream); 4] = [
        &|_| device.wait_for_queued_work().unwrap(),
        &|_| device.synchronize().unwrap(),
        &|_| assert!(device.synchronize_timeout(Duration::from_secs(20)).unwrap()),
        &|it| assert!(it.record_event().unwrap().wait_timeout(Duration::from_secs(20)).unwrap()),
    ];
    for wait in waits {
        let other = cudarc::driver::CudaContext::new_non_primary(0, 0).unwrap();
        other.bind_to_thread().unwrap();
        let raw = device.stream_as_meant(gpu_sys::RawStream::DEFAULT);
        let stream = unsafe { device.borrow_stream_of_any_context(raw, None) }.unwrap();
        assert_ne!(stream.id(), device.default_stream().unwrap().id());
        let gate = stream.hold(Duration::from_millis(200)).unwrap();
        unsafe { stream.fill(memory.ptr(), 256, 1) }.unwrap();
        assert!(!stream.is_idle().unwrap());
        wait(&stream);
        assert!(stream.is_idle().unwrap());
        drop((gate, stream, other));
        device.synchronize().unwrap();
    }
}

const BLOCKS: u32 = 128;

unsafe fn launch(
    (module, name): (sys::CUmodule, &CStr),
    stream: &Stream,
    may_start_early: bool,
    mut arguments: [DevicePtr; 2],
) {
    let mut function = null_mut();
    let mut attribute: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
    attribute.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attribute.value.programmaticStreamSerializationAllowed = may_start_early.into();
    let config = sys::CUlaunchConfig {
        gridDimX: BLOCKS,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: 256,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: 0,
        hStream: stream.as_raw().as_ptr().cast(),
        attrs: &mut attribute,
        numAttrs: 1,
    };
    let mut list = arguments.each_mut().map(|argument| std::ptr::from_mut(argument).cast());
    unsafe {
        sys::cuModuleGetFunction(&mut function, module, name.as_ptr()).result().unwrap();
        sys::cuLaunchKernelEx(&config, function, list.as_mut_ptr(), null_mut()).result().unwrap();
    }
}

/// A cache hands freed bytes to their next owner at another address, in stream order. NVIDIA
/// promises that order between aliases only for a grid that starts after the earlier one ends.
#[test]
#[ignore = "needs a GPU of compute capability 9.0 or later"]
fn an_early_started_kernel_still_writes_last_through_an_alias() {
    let device = Driver::cuda().unwrap().device(0).unwrap();
    let _current = cudarc::driver::CudaContext::new(0).unwrap();
    let (stream, size) = (device.new_stream().unwrap(), device.page_granularity().unwrap());
    let range = device.reserve_addresses(2 * size).unwrap();
    let page = device.create_page(size).unwrap();
    let [old, new] = [0, size as u64].map(|at| range.map(range.start() + at, &page).unwrap());
    let counters = device.alloc(16).unwrap();
    let (early, wrong) = (counters.ptr(), counters.ptr() + 8);

    let ptx = concat!(include_str!("dependent_launch.ptx"), "\0");
    let (mut module, mut counts) = (null_mut(), [0; 16]);
    unsafe {
        sys::cuModuleLoadData(&mut module, ptx.as_ptr().cast()).result().unwrap();
        stream.fill(early, 16, 0).unwrap();
        for _ in 0..500 {
            launch((module, c"late_writer"), &stream, false, [old.ptr(), 0]);
            launch((module, c"next_owner"), &stream, true, [new.ptr(), early]);
            stream.count_unequal_words(new.ptr(), BLOCKS as usize * 256, 4, wrong).unwrap();
        }
        stream.download(early, &mut counts).unwrap();
        sys::cuModuleUnload(module).result().unwrap();
    }
    assert_ne!(counts[..8], [0; 8], "the kernels never overlapped, so this shows nothing");
    assert_eq!(counts[8..], [0; 8]);
}
