BEGIN TRANSACTION;
CREATE TABLE tasc_format (version INTEGER NOT NULL);
INSERT INTO "tasc_format" VALUES(1);
CREATE TABLE tasc_log (
        namespace TEXT NOT NULL, rev BIGINT NOT NULL, written BIGINT NOT NULL,
        token TEXT NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (namespace, rev));
INSERT INTO "tasc_log" VALUES('"tasc"',7,8108,'2ea9efd47d4900','[["\"job\"\t\"triggered\"\troster",2,"{\"id\":\"triggered\",\"sessions\":[\"6a6684211c37a0\"]}",null],["\"job\"\t\"triggered\"\trequest 84b67e6f53e370.6",0,"{\"due\":1735689540.0}",null],["\"job\"\t\"unanswered\"\troster",0,"{\"id\":\"unanswered\",\"sessions\":[\"6a6684211c37a0\"]}",null],["\"job\"\t\"unanswered\"\trequest 84b67e6f53e370.7",0,"{\"args\":{\"tuple\":[\"args\"]},\"detached\":true}",null]]');
CREATE TABLE tasc_record (
        namespace TEXT NOT NULL, key TEXT NOT NULL, version BIGINT NOT NULL, value TEXT NOT NULL,
        PRIMARY KEY (namespace, key));
INSERT INTO "tasc_record" VALUES('"tasc"','6a6684211c37a0	session',1,'a');
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	"everything"	roster',2,'{"id":"everything","sessions":["6a6684211c37a0"]}');
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	#5e62bdcd401201c559da96d4786312471e0e2165b84e33e4bcba916c0739552a	roster',2,'{"id":{"tuple":[0.5,{"dataclass":["Point",{"x":"xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx","y":0}]}]},"sessions":["6a6684211c37a0"]}');
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	"retrying"	roster',2,'{"id":"retrying","sessions":["6a6684211c37a0"]}');
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	"triggered"	roster',7,'{"id":"triggered","sessions":["6a6684211c37a0"]}');
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	"paused"	roster',6,'{"id":"paused","sessions":["6a6684211c37a0"],"paused":true}');
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	"held"	roster',2,'{"id":"held","sessions":["6a6684211c37a0"]}');
INSERT INTO "tasc_record" VALUES('"tasc"','"daily"	"report"	roster',2,'{"id":"report","sessions":["6a6684211c37a0"]}');
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	"everything"	progress',4,'{"epoch":29779346995155546,"schedule":"60.0","due":1735689720.0,"interval":60.0,"args":{"tuple":[]},"state":{"dict":{"plain":[null,true,1,1.5,"é\u0000"],"wide":{"tuple":[{"int":"0x400000000000000000"},{"float":"-inf"},{"text":"7bKA"},{"bytes":"/w=="}]},"keys":{"pairs":[[1,{"set":[2]}],[{"tuple":[3]},4]]},"times":[{"datetime":["2025-10-26T02:30:00+01:00","Europe/Berlin",1]},{"datetime":["2025-01-01T00:00:00+00:00",null,0]},{"date":"2025-01-02"},{"timedelta":[-1,0,1]}],"others":[{"Decimal":"1.10"},{"UUID":"00000000-0000-0000-0000-000000000007"},{"enum":["Colour",{"tuple":[1,1,1]}]},{"dataclass":["Point",{"x":1,"y":{"enum":["Colour","red"]}}]}]}},"number":1,"seq":1,"message":{"dict":{"plain":[null,true,1,1.5,"é\u0000"],"wide":{"tuple":[{"int":"0x400000000000000000"},{"float":"-inf"},{"text":"7bKA"},{"bytes":"/w=="}]},"keys":{"pairs":[[1,{"set":[2]}],[{"tuple":[3]},4]]},"times":[{"datetime":["2025-10-26T02:30:00+01:00","Europe/Berlin",1]},{"datetime":["2025-01-01T00:00:00+00:00",null,0]},{"date":"2025-01-02"},{"timedelta":[-1,0,1]}],"others":[{"Decimal":"1.10"},{"UUID":"00000000-0000-0000-0000-000000000007"},{"enum":["Colour",{"tuple":[1,1,1]}]},{"dataclass":["Point",{"x":1,"y":{"enum":["Colour","red"]}}]}]}},"detached":true}');
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	#5e62bdcd401201c559da96d4786312471e0e2165b84e33e4bcba916c0739552a	progress',4,'{"epoch":29779346995155547,"schedule":"60.0","due":1735689720.0,"interval":60.0,"args":{"tuple":[]},"state":1,"number":1,"seq":1,"message":1,"detached":true}');
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	"retrying"	progress',5,'{"epoch":29779346995155548,"schedule":"60.0","due":1735689660.0,"interval":60.0,"args":{"tuple":[]},"state":null,"detached":true,"retry":[1735689660.0,2,true]}');
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	"triggered"	progress',4,'{"epoch":29779346995155549,"schedule":"60.0","due":1735689720.0,"interval":60.0,"args":{"tuple":[]},"state":1,"number":1,"seq":1,"message":1,"detached":true}');
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	"paused"	progress',4,'{"epoch":29779346995155550,"schedule":"60.0","due":1735689720.0,"interval":60.0,"args":{"tuple":[]},"state":1,"number":1,"seq":1,"message":1,"detached":true}');
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	"held"	progress',4,'{"epoch":29779346995155551,"schedule":"60.0","due":1735689720.0,"interval":60.0,"args":{"tuple":[]},"state":1,"number":1,"seq":1,"message":1}');
INSERT INTO "tasc_record" VALUES('"tasc"','"daily"	"report"	progress',3,'{"epoch":41678735334698219,"schedule":"0 6 * * * Europe/Berlin","due":1735707600.0,"interval":null,"args":{"tuple":[]},"state":null,"detached":true}');
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	"triggered"	request 84b67e6f53e370.6',7,'{"due":1735689540.0}');
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	"unanswered"	roster',7,'{"id":"unanswered","sessions":["6a6684211c37a0"]}');
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	"unanswered"	request 84b67e6f53e370.7',7,'{"args":{"tuple":["args"]},"detached":true}');
CREATE TABLE tasc_session (
        namespace TEXT NOT NULL, id TEXT NOT NULL, expires DOUBLE PRECISION NOT NULL,
        cursor BIGINT NOT NULL, holds_lock BOOLEAN NOT NULL,
        PRIMARY KEY (namespace, id));
INSERT INTO "tasc_session" VALUES('"tasc"','6a6684211c37a0',1.79823375193199062353e+09,0,1);
COMMIT;
