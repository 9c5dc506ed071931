//! NVIDIA's run-time compiler.
//!
//! It is loaded here and not through cudarc, which knows neither pip's folders nor CUDA 13's name.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;

use libloading::Library;

use super::library::{self, function};
use crate::backend::{DeviceError, Result};

type Program = *mut c_void;
type Texts = *const *const c_char;
type Create = unsafe extern "C" fn(&mut Program, Text, Text, c_int, Texts, Texts) -> c_int;
type Text = *const c_char;

/// What to compile to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    /// PTX for this architecture or any later, which the driver assembles.
    Ptx(u32),
    Cubin(u32),
}

impl Output {
    pub fn architecture(self) -> u32 {
        let (Output::Ptx(architecture) | Output::Cubin(architecture)) = self;
        architecture
    }

    pub fn option(self) -> String {
        match self {
            Output::Ptx(architecture) => format!("--gpu-architecture=compute_{architecture}"),
            Output::Cubin(architecture) => format!("--gpu-architecture=sm_{architecture}"),
        }
    }
}

pub struct Nvrtc {
    library: Library,
    /// NVRTC opens this by name, which works outside the loader's path only once it is loaded.
    _builtins: Option<Library>,
    /// As `1000 * major + 10 * minor`.
    pub version: u32,
    pub architectures: Vec<u32>,
}

/// The command that installs the NVRTC and NCCL for a driver. For CUDA 13, that NVRTC is the one
/// that the tests use.
pub fn install_command(driver_version: u32) -> &'static str {
    match driver_version {
        13_000.. => "pip install nvidia-cuda-nvrtc==13.0.88 nvidia-nccl-cu13==2.32.7",
        _ => "pip install nvidia-cuda-nvrtc-cu12 nvidia-nccl-cu12",
    }
}

impl Nvrtc {
    /// Loads the newest major version whose code the driver can run.
    pub fn load(driver_version: u32) -> Result<Self> {
        let majors = (12..=driver_version / 1000).rev();
        let names: Vec<_> = majors.map(|major| format!("libnvrtc.so.{major}")).collect();
        let (library, path) = library::find(&names).ok_or_else(|| {
            let (names, install) = (names.join(" or "), install_command(driver_version));
            DeviceError(format!("NVRTC ({names}) is missing; install it with `{install}`"))
        })?;
        let (mut major, mut minor, mut count) = (0, 0, 0);
        type Version = unsafe extern "C" fn(&mut u32, &mut u32) -> c_int;
        type Fill = unsafe extern "C" fn(*mut u32) -> c_int;
        // SAFETY: the types are those of nvrtc.h, and the list has the length that NVRTC gave.
        let architectures = unsafe {
            check(function::<Version>(&library, "nvrtcVersion")?(&mut major, &mut minor))?;
            check(function::<Fill>(&library, "nvrtcGetNumSupportedArchs")?(&mut count))?;
            let mut list = vec![0; count as usize];
            check(function::<Fill>(&library, "nvrtcGetSupportedArchs")?(list.as_mut_ptr()))?;
            list
        };
        let builtins = path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
        let version = 1000 * major + 10 * minor;
        Ok(Self { library, _builtins: library::load(&builtins), version, architectures })
    }

    /// Compiles `source`, which may include any of the named `headers`.
    pub fn compile(
        &self,
        source: &str,
        headers: &[(&str, &str)],
        options: &[&str],
        output: Output,
        one_architecture: bool,
    ) -> Result<Vec<u8>> {
        type Compile = unsafe extern "C" fn(Program, c_int, Texts) -> c_int;
        type Destroy = unsafe extern "C" fn(&mut Program) -> c_int;
        let main = CTexts::new([source, "kernel.cu"])?;
        let names = CTexts::new(headers.iter().map(|(name, _)| *name))?;
        let texts = CTexts::new(headers.iter().map(|(_, text)| *text))?;
        let target = output.option() + if one_architecture { "a" } else { "" };
        let options = CTexts::new(options.iter().copied().chain([&*target]))?;
        // SAFETY: the types are those of nvrtc.h, and every string outlives the program.
        unsafe {
            let create = function::<Create>(&self.library, "nvrtcCreateProgram")?;
            let compile = function::<Compile>(&self.library, "nvrtcCompileProgram")?;
            let destroy = function::<Destroy>(&self.library, "nvrtcDestroyProgram")?;
            let (mut program, source, name) = (null_mut(), main.pointers[0], main.pointers[1]);
            check(create(&mut program, source, name, texts.len(), texts.list(), names.list()))?;
            let image = match (compile(program, options.len(), options.list()), output) {
                (0, Output::Ptx(_)) => self.fetch(program, "PTX"),
                (0, Output::Cubin(_)) => self.fetch(program, "CUBIN"),
                _ => self.fetch(program, "ProgramLog").and_then(|log| {
                    Err(DeviceError(String::from_utf8_lossy(&log).trim_end_matches('\0').into()))
                }),
            };
            destroy(&mut program);
            image
        }
    }

    /// # Safety
    /// `program` must be alive.
    unsafe fn fetch(&self, program: Program, what: &str) -> Result<Vec<u8>> {
        type Size = unsafe extern "C" fn(Program, &mut usize) -> c_int;
        type Get = unsafe extern "C" fn(Program, *mut u8) -> c_int;
        let mut size = 0;
        // SAFETY: the types are those of nvrtc.h, and `bytes` has the size that NVRTC gave.
        unsafe {
            let measure = function::<Size>(&self.library, &format!("nvrtcGet{what}Size"))?;
            let get = function::<Get>(&self.library, &format!("nvrtcGet{what}"))?;
            check(measure(program, &mut size))?;
            let mut bytes = vec![0; size];
            check(get(program, bytes.as_mut_ptr()))?;
            Ok(bytes)
        }
    }
}

fn check(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(DeviceError(format!("NVRTC failed with code {status}"))) }
}

/// A C array of C strings.
struct CTexts {
    pointers: Vec<Text>,
    _owned: Vec<CString>,
}

impl CTexts {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let owned = texts.into_iter().map(CString::new).collect::<std::result::Result<Vec<_>, _>>();
        let owned = owned.map_err(|error| DeviceError(error.to_string()))?;
        Ok(Self { pointers: owned.iter().map(|text| text.as_ptr()).collect(), _owned: owned })
    }

    fn len(&self) -> c_int {
        self.pointers.len() as c_int
    }

    fn list(&self) -> Texts {
        self.pointers.as_ptr()
    }
}
