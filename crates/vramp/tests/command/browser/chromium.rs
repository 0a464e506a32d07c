//! Headless Chromium, driven by the DevTools protocol over a pipe.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
                     --disable-background-networking --disable-component-update \
                     --window-size=1200,900 --remote-debugging-pipe";

pub struct Chromium {
    child: Child,
    replies: BufReader<ChildStdout>,
    /// What it has said unasked since the page was opened.
    events: Vec<Value>,
    session: Option<Value>,
    _profile: tempfile::TempDir,
}

impl Chromium {
    /// The variable `CHROMIUM` names the program, if that is not `chromium`.
    pub fn start() -> Self {
        let profile = tempfile::tempdir().unwrap();
        // SAFETY: the call takes nothing, and cannot fail.
        let is_root = unsafe { libc::geteuid() } == 0;
        let mut child = Command::new("sh")
            // It takes commands on descriptor 3 and answers on 4. The timeout ends a hung test.
            .args(["-c", r#"exec timeout 180 "${CHROMIUM:-chromium}" "$@" 3<&0 4>&1 >&2"#, "sh"])
            .args(FLAGS.split_whitespace().chain(is_root.then_some("--no-sandbox")))
            .arg(format!("--user-data-dir={}", profile.path().display()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let replies = BufReader::new(child.stdout.take().unwrap());
        let mut this = Self { child, replies, events: vec![], session: None, _profile: profile };
        let target = this.call("Target.createTarget", json!({"url": "about:blank"}));
        let attach = json!({"targetId": target["targetId"], "flatten": true});
        this.session = Some(this.call("Target.attachToTarget", attach)["sessionId"].clone());
        for domain in ["Page", "Runtime", "Log", "Network"] {
            this.call(&format!("{domain}.enable"), json!({}));
        }
        let offline = json!({"offline": true, "latency": 0, "downloadThroughput": -1, "uploadThroughput": -1});
        this.call("Network.emulateNetworkConditions", offline);
        this.prefer("light");
        this
    }

    pub fn open(&mut self, page: &Path) {
        self.events.clear();
        self.call("Page.navigate", json!({"url": format!("file://{}", page.display())}));
        while !self.events.iter().any(|event| event["method"] == "Page.loadEventFired") {
            let event = self.receive();
            self.events.push(event);
        }
    }

    /// The value of a JavaScript expression, once what is pending has been drawn.
    pub fn evaluate(&mut self, expression: &str) -> Value {
        let expression = format!(
            "new Promise((go) => requestAnimationFrame(() => setTimeout(go))).then(() => {expression})"
        );
        let params = json!({"expression": expression, "returnByValue": true, "awaitPromise": true});
        let reply = self.call("Runtime.evaluate", params);
        assert!(reply["exceptionDetails"].is_null(), "{reply}");
        reply["result"]["value"].clone()
    }

    /// What a person sees of the first element that matches.
    pub fn text(&mut self, selector: &str) -> String {
        let text = self.evaluate(&format!("document.querySelector({selector:?}).innerText"));
        text.as_str().unwrap().into()
    }

    /// Scrolls to an element, and gives the point so far across it and 10 pixels down.
    fn point_in(&mut self, selector: &str, across: f64) -> (f64, f64) {
        let place = self.evaluate(&format!(
            "{{ const element = document.querySelector({selector:?});
                element.scrollIntoView({{ block: 'center' }});
                return element.getBoundingClientRect().toJSON(); }}"
        ));
        let [left, top, width] = ["left", "top", "width"].map(|key| place[key].as_f64().unwrap());
        (left + across * width, top + 10.0)
    }

    /// Moves, presses or releases the mouse, so far across the element.
    pub fn mouse(&mut self, action: &str, selector: &str, across: f64) {
        let (x, y) = self.point_in(selector, across);
        let event = json!({
            "type": format!("mouse{action}"), "x": x, "y": y,
            "button": "left", "buttons": u8::from(action != "Released"), "clickCount": 1,
        });
        self.call("Input.dispatchMouseEvent", event);
    }

    pub fn click(&mut self, selector: &str) {
        ["Moved", "Pressed", "Released"].iter().for_each(|it| self.mouse(it, selector, 0.5));
    }

    /// Touches the middle of an element's top with a finger.
    pub fn tap(&mut self, selector: &str) {
        let (x, y) = self.point_in(selector, 0.5);
        for (action, points) in [("touchStart", json!([{"x": x, "y": y}])), ("touchEnd", json!([]))]
        {
            self.call("Input.dispatchTouchEvent", json!({"type": action, "touchPoints": points}));
        }
    }

    pub fn focus(&mut self, selector: &str) {
        self.evaluate(&format!("document.querySelector({selector:?}).focus()"));
    }

    pub fn press(&mut self, key: &str) {
        let (code, text) = match key {
            "Enter" => (13, "\r"),
            "Tab" | "Shift+Tab" => (9, ""),
            "End" => (35, ""),
            "Home" => (36, ""),
            "ArrowUp" => (38, ""),
            "ArrowRight" => (39, ""),
            _ => panic!("no code is known for {key}"),
        };
        let (key, modifiers) = key.strip_prefix("Shift+").map_or((key, 0), |key| (key, 8));
        for action in ["keyDown", "keyUp"] {
            let event = json!({"type": action, "key": key, "windowsVirtualKeyCode": code, "text": text, "modifiers": modifiers});
            self.call("Input.dispatchKeyEvent", event);
        }
    }

    /// A touch screen 375 pixels wide.
    pub fn become_phone(&mut self) {
        let screen = json!({"width": 375, "height": 700, "deviceScaleFactor": 1, "mobile": true});
        self.call("Emulation.setDeviceMetricsOverride", screen);
        self.call("Emulation.setTouchEmulationEnabled", json!({"enabled": true}));
    }

    /// `scheme` is `light` or `dark`.
    pub fn prefer(&mut self, scheme: &str) {
        let features = json!([{"name": "prefers-color-scheme", "value": scheme}]);
        self.call("Emulation.setEmulatedMedia", json!({"features": features}));
        // The page is told of the change just before it draws its next frame.
        self.evaluate("new Promise(requestAnimationFrame)");
    }

    /// The page has thrown nothing, logged nothing, and asked for nothing but itself.
    pub fn assert_quiet(&mut self) {
        self.evaluate("0");
        let is_noise = |event: &&Value| match event["method"].as_str().unwrap() {
            "Runtime.exceptionThrown" | "Runtime.consoleAPICalled" | "Log.entryAdded" => true,
            "Page.javascriptDialogOpening" => true,
            "Network.requestWillBeSent" => {
                let url = event["params"]["request"]["url"].as_str().unwrap();
                event["params"]["type"] != "Document" && !url.starts_with("data:image/webp")
            }
            _ => false,
        };
        assert_eq!(self.events.iter().find(is_noise), None);
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        let mut message = json!({"id": 1, "method": method, "params": params});
        self.session.iter().for_each(|session| message["sessionId"] = session.clone());
        let commands = self.child.stdin.as_mut().unwrap();
        commands.write_all(format!("{message}\0").as_bytes()).expect("Chromium is running");
        loop {
            let reply = self.receive();
            if reply["id"] == 1 {
                assert!(reply["error"].is_null(), "{method}: {reply}");
                return reply["result"].clone();
            }
            self.events.push(reply);
        }
    }

    fn receive(&mut self) -> Value {
        let mut bytes = Vec::new();
        self.replies.read_until(0, &mut bytes).unwrap();
        serde_json::from_slice(bytes.strip_suffix(b"\0").expect("Chromium is running")).unwrap()
    }
}

impl Drop for Chromium {
    fn drop(&mut self) {
        // Waiting closes the pipe, at which it quits.
        let _ = self.child.wait();
    }
}
