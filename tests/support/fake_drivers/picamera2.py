"""A stand-in for picamera2 0.3 with a Camera Module 2 or 3, written from its source.

It keeps what goes wrong: a small size picks a cropped mode, "RGB888" is B, G, R in memory, early frames are
badly exposed, gains of 0 mean automatic, unknown controls raise, and USB cameras are listed too.
"""

from fake_setup import SETUP, exposure, misbehave, note, picture

if SETUP.get("fault") == "numpy":
    raise ValueError("numpy.dtype size changed, may indicate binary incompatibility")
if "ribbon" not in SETUP:
    raise ModuleNotFoundError("No module named 'picamera2'", name="picamera2")

_MODES = {
    "imx219": [
        ((640, 480), (1000, 752, 1280, 960)),
        ((1640, 1232), (0, 0, 3280, 2464)),
        ((1920, 1080), (680, 692, 1920, 1080)),
        ((3280, 2464), (0, 0, 3280, 2464)),
    ],
    "imx708": [
        ((1536, 864), (768, 432, 3072, 1728)),
        ((2304, 1296), (0, 0, 4608, 2592)),
        ((4608, 2592), (0, 0, 4608, 2592)),
    ],
}


class Picamera2:
    @staticmethod
    def global_camera_info():
        found = [(model, "/base/soc/i2c0mux/i2c@1/sensor@10") for model in SETUP["ribbon"]]
        found += [("Webcam", "/base/scb/pcie@7d500000/usb@0,0-1.1")] * SETUP.get("usb", False)
        return [{"Model": model, "Id": name, "Num": number} for number, (model, name) in enumerate(found)]

    @staticmethod
    def load_tuning_file(tuning_file):
        if SETUP.get("fault") == "uncalibrated":
            raise RuntimeError("Tuning file not found")
        curve = [3000, 0.9, 0.3, 5000, 1 / 1.5 + 0.1, 1 / 1.8 - 0.1, 6000, 1 / 1.5 - 0.1, 1 / 1.8 + 0.1]
        return {"version": 2.0, "algorithms": [{"rpi.agc": {}}, {"rpi.awb": {"ct_curve": curve}}]}

    @staticmethod
    def find_tuning_algo(tuning, name):
        return next(algo for algo in tuning["algorithms"] if name in algo)[name]

    def __init__(self, camera_num=0):
        self._model = self.global_camera_info()[camera_num]["Model"]
        if SETUP.get("fault") == "busy":
            cause = RuntimeError("Failed to acquire camera: Device or resource busy")
            raise RuntimeError("Camera __init__ sequence did not complete.") from cause
        modes = _MODES[self._model]
        self.sensor_modes = [{"size": size, "crop_limits": crop, "bit_depth": 10} for size, crop in modes]
        self.sensor_resolution = modes[-1][0]
        lens = ("AfMode", "LensPosition") if self._model == "imx708" else ()
        self.camera_controls = dict.fromkeys(("AwbEnable", "ColourGains", "ExposureTime", *lens))
        self._frame = None
        print("[0:00:01] INFO Camera camera_manager.cpp libcamera", flush=True)
        note("open")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        note("close")

    def create_still_configuration(self, main=(), buffer_count=1, controls=(), queue=True, sensor=()):
        main = {"format": "BGR888", "size": self.sensor_resolution, **dict(main)}
        main["size"] = tuple(side - side % 2 for side in main["size"])
        return {"main": main, "controls": dict(controls), "sensor": dict(sensor)}

    def configure(self, config):
        for name in config["controls"].keys() - self.camera_controls.keys():
            raise RuntimeError(f"Control {name} is not advertised by libcamera")
        wanted = config["sensor"].get("output_size", config["main"]["size"])
        mode = min(self.sensor_modes, key=lambda mode: abs(mode["size"][0] - wanted[0]))
        left, _, width, _ = mode["crop_limits"]
        self._view = (left / self.sensor_resolution[0], (left + width) / self.sensor_resolution[0])
        self._config = config
        note("mode {}x{}".format(*mode["size"]))

    def start(self):
        self._frame = 0

    def capture_metadata(self):
        misbehave()
        self._frame += 1
        controls = self._config["controls"]
        gains = controls.get("ColourGains", (0, 0))
        metadata = {
            "ExposureTime": round(10_000 * exposure(self._frame)),
            "AnalogueGain": 2.0,
            "DigitalGain": 1.0,
            "ColourGains": tuple(gains if all(gains) else SETUP.get("auto_gains", (1.5, 1.8))),
            "Lux": SETUP.get("lux", 5000),
        }
        if controls.get("AfMode") == 2:
            metadata["AfState"] = 1 if self._frame < 50 else 2
        return metadata

    def capture_arrays(self, names=("main",)):
        metadata = self.capture_metadata()
        note(f"lens {metadata.get('AfState', self._config['controls'].get('LensPosition'))}")
        red, blue = metadata["ColourGains"]
        level = metadata["ExposureTime"] / 10_000
        main = self._config["main"]
        rgb = picture(main["size"], self._view, (level * red / 1.5, level, level * blue / 1.8))
        return [{"BGR888": rgb, "RGB888": rgb[..., ::-1]}[main["format"]] for _ in names], metadata
