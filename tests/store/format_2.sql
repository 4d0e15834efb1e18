BEGIN TRANSACTION;
CREATE TABLE tasc_format (version INTEGER NOT NULL);
INSERT INTO "tasc_format" VALUES(2);
CREATE TABLE tasc_log (
        namespace TEXT NOT NULL, rev BIGINT NOT NULL, written BIGINT NOT NULL,
        token TEXT NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (namespace, rev));
INSERT INTO "tasc_log" VALUES('"tasc"',1,42,'680b093823b9e4','[["2.a3fae94b910e4c\tsession",0,"a",null]]');
INSERT INTO "tasc_log" VALUES('"tasc"',2,540,'a6aae719febada','[["\"job\"\t\"retrying\"\troster",0,"{\"id\":\"retrying\",\"sessions\":[\"2.a3fae94b910e4c\"]}",null],["\"job\"\t\"retrying\"\trequest 71daf6fe40043d.0",0,"{\"args\":{\"tuple\":[]},\"detached\":true}",null],["\"job\"\t\"bounded\"\troster",0,"{\"id\":\"bounded\",\"sessions\":[\"2.a3fae94b910e4c\"],\"schedule\":{\"interval\":1800.0,\"end\":1735695600.0},\"rescheduled_at\":1735689600.0}",null],["\"job\"\t\"bounded\"\trequest 71daf6fe40043d.1",0,"{\"args\":{\"tuple\":[]},\"detached\":true}",null]]');
INSERT INTO "tasc_log" VALUES('"tasc"',3,836,'6270b1b53ad3e2','[["\"job\"\t\"tokyo\"\troster",0,"{\"id\":\"tokyo\",\"sessions\":[\"2.a3fae94b910e4c\"],\"schedule\":{\"cron\":\"0 6 * * *\",\"timezone\":\"Asia/Tokyo\"},\"rescheduled_at\":1735689600.0}",null],["\"job\"\t\"tokyo\"\trequest 71daf6fe40043d.2",0,"{\"args\":{\"tuple\":[]},\"detached\":true}",null]]');
INSERT INTO "tasc_log" VALUES('"tasc"',4,1560,'982b1c71202002','[["\"job\"\t\"retrying\"\tprogress",0,"{\"epoch\":61483736848948172,\"schedule\":\"3600.0\",\"due\":1735693200.0,\"interval\":3600.0,\"args\":{\"tuple\":[]},\"state\":null,\"detached\":true,\"as_of\":1735689600.0}","{\"change\":\"joined\",\"ticket\":\"71daf6fe40043d.0\"}"],["\"job\"\t\"retrying\"\trequest 71daf6fe40043d.0",2,null,null],["\"job\"\t\"bounded\"\tprogress",0,"{\"epoch\":61483736848948173,\"schedule\":\"1800.0\",\"due\":1735691400.0,\"interval\":1800.0,\"args\":{\"tuple\":[]},\"state\":null,\"detached\":true,\"own\":{\"interval\":1800.0,\"end\":1735695600.0},\"as_of\":1735689600.0}","{\"change\":\"joined\",\"ticket\":\"71daf6fe40043d.1\"}"],["\"job\"\t\"bounded\"\trequest 71daf6fe40043d.1",2,null,null]]');
INSERT INTO "tasc_log" VALUES('"tasc"',5,1965,'72f136f8331540','[["\"job\"\t\"tokyo\"\tprogress",0,"{\"epoch\":61483736848948174,\"schedule\":\"0 6 * * * Asia/Tokyo\",\"due\":1735765200.0,\"interval\":null,\"args\":{\"tuple\":[]},\"state\":null,\"detached\":true,\"own\":{\"cron\":\"0 6 * * *\",\"timezone\":\"Asia/Tokyo\"},\"as_of\":1735689600.0}","{\"change\":\"joined\",\"ticket\":\"71daf6fe40043d.2\"}"],["\"job\"\t\"tokyo\"\trequest 71daf6fe40043d.2",3,null,null]]');
INSERT INTO "tasc_log" VALUES('"tasc"',6,2321,'bd33c04849a085','[["\"job\"\t\"bounded\"\tprogress",4,"{\"epoch\":61483736848948173,\"schedule\":\"1800.0\",\"due\":1735691400.0,\"interval\":1800.0,\"args\":{\"tuple\":[]},\"state\":null,\"detached\":true,\"retry\":[1735691400.0,1,true],\"own\":{\"interval\":1800.0,\"end\":1735695600.0},\"as_of\":1735691400.0,\"started\":[\"a\",1735691400.0]}","{\"change\":\"moved\"}"]]');
INSERT INTO "tasc_log" VALUES('"tasc"',7,2650,'de8c9dcab8aaa5','[["\"job\"\t\"bounded\"\tprogress",6,"{\"epoch\":61483736848948173,\"schedule\":\"1800.0\",\"due\":1735693200.0,\"interval\":1800.0,\"args\":{\"tuple\":[]},\"state\":1,\"number\":1,\"detached\":true,\"own\":{\"interval\":1800.0,\"end\":1735695600.0},\"as_of\":1735691400.0,\"succeeded_at\":1735691400.0}","{\"change\":\"ran\"}"]]');
INSERT INTO "tasc_log" VALUES('"tasc"',8,3351,'d5ef6a087a624a','[["\"job\"\t\"retrying\"\tprogress",4,"{\"epoch\":61483736848948172,\"schedule\":\"3600.0\",\"due\":1735693200.0,\"interval\":3600.0,\"args\":{\"tuple\":[]},\"state\":null,\"detached\":true,\"retry\":[1735693200.0,1,true],\"as_of\":1735693200.0,\"started\":[\"a\",1735693200.0]}","{\"change\":\"moved\"}"],["\"job\"\t\"bounded\"\tprogress",7,"{\"epoch\":61483736848948173,\"schedule\":\"1800.0\",\"due\":1735693200.0,\"interval\":1800.0,\"args\":{\"tuple\":[]},\"state\":1,\"number\":1,\"detached\":true,\"retry\":[1735693200.0,1,true],\"own\":{\"interval\":1800.0,\"end\":1735695600.0},\"as_of\":1735693200.0,\"started\":[\"a\",1735693200.0],\"succeeded_at\":1735691400.0}","{\"change\":\"moved\"}"]]');
INSERT INTO "tasc_log" VALUES('"tasc"',9,3952,'a5e1686c655060','[["\"job\"\t\"retrying\"\tprogress",8,"{\"epoch\":61483736848948172,\"schedule\":\"3600.0\",\"due\":1735693200.0,\"interval\":3600.0,\"args\":{\"tuple\":[]},\"state\":null,\"detached\":true,\"retry\":[1735693200.0,2,true],\"as_of\":1735693200.0}","{\"change\":\"moved\"}"],["\"job\"\t\"bounded\"\tprogress",8,"{\"epoch\":61483736848948173,\"schedule\":\"1800.0\",\"due\":1735695000.0,\"interval\":1800.0,\"args\":{\"tuple\":[]},\"state\":2,\"number\":2,\"detached\":true,\"own\":{\"interval\":1800.0,\"end\":1735695600.0},\"as_of\":1735693200.0,\"succeeded_at\":1735693200.0}","{\"change\":\"ran\"}"]]');
INSERT INTO "tasc_log" VALUES('"tasc"',10,4720,'b2247ee882a007','[["\"job\"\t\"retrying\"\tprogress",9,"{\"epoch\":61483736848948172,\"schedule\":\"3600.0\",\"due\":1735693200.0,\"interval\":3600.0,\"args\":{\"tuple\":[]},\"state\":null,\"detached\":true,\"retry\":[1735693200.0,2,true],\"as_of\":1735693200.0,\"backoff_ends\":1735693210.0}","{\"change\":\"crashed\",\"error\":[\"ValueError\",\"boom\",\"Traceback (most recent call last):\\n  File \\\"f2.py\\\", line 7, in <lambda>\\n    [a]=nodes.start(\\\"a\\\", lambda id,s: fail() if id==\\\"retrying\\\" else (\\\"continue\\\",(s or 0)+1), interval=\\\"1h\\\", retries=1, backoff=\\\"10s\\\")\\n                                      ^^^^^^\\n  File \\\"tests/tasks/kit.py\\\", line 30, in fail\\n    raise ValueError(\\\"boom\\\")\\nValueError: boom\\n\"]}"]]');
INSERT INTO "tasc_log" VALUES('"tasc"',11,4766,'e8735acef9657f','[["2.a3fae94b910e4c\tsession",null,null,null]]');
CREATE TABLE tasc_rate (
        namespace TEXT NOT NULL, scheduler TEXT NOT NULL, booked_until DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (namespace, scheduler));
CREATE TABLE tasc_record (
        namespace TEXT NOT NULL, key TEXT NOT NULL, version BIGINT NOT NULL, value TEXT NOT NULL,
        PRIMARY KEY (namespace, key));
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	"retrying"	roster',2,'{"id":"retrying","sessions":["2.a3fae94b910e4c"]}');
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	"bounded"	roster',2,'{"id":"bounded","sessions":["2.a3fae94b910e4c"],"schedule":{"interval":1800.0,"end":1735695600.0},"rescheduled_at":1735689600.0}');
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	"tokyo"	roster',3,'{"id":"tokyo","sessions":["2.a3fae94b910e4c"],"schedule":{"cron":"0 6 * * *","timezone":"Asia/Tokyo"},"rescheduled_at":1735689600.0}');
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	"retrying"	progress',10,'{"epoch":61483736848948172,"schedule":"3600.0","due":1735693200.0,"interval":3600.0,"args":{"tuple":[]},"state":null,"detached":true,"retry":[1735693200.0,2,true],"as_of":1735693200.0,"backoff_ends":1735693210.0}');
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	"bounded"	progress',9,'{"epoch":61483736848948173,"schedule":"1800.0","due":1735695000.0,"interval":1800.0,"args":{"tuple":[]},"state":2,"number":2,"detached":true,"own":{"interval":1800.0,"end":1735695600.0},"as_of":1735693200.0,"succeeded_at":1735693200.0}');
INSERT INTO "tasc_record" VALUES('"tasc"','"job"	"tokyo"	progress',5,'{"epoch":61483736848948174,"schedule":"0 6 * * * Asia/Tokyo","due":1735765200.0,"interval":null,"args":{"tuple":[]},"state":null,"detached":true,"own":{"cron":"0 6 * * *","timezone":"Asia/Tokyo"},"as_of":1735689600.0}');
CREATE TABLE tasc_run (
        namespace TEXT NOT NULL, task TEXT  NOT NULL, failed INTEGER NOT NULL,
        number BIGINT NOT NULL, scheduler TEXT  NOT NULL, position BIGINT NOT NULL,
        body TEXT NOT NULL, PRIMARY KEY (namespace, task, failed, number));
INSERT INTO "tasc_run" VALUES('"tasc"','"job"	"bounded"',0,1,'"job"',117440512,'["bounded",1735691400.0,1735691400.0,0.0,1,"a","ok",null]');
INSERT INTO "tasc_run" VALUES('"tasc"','"job"	"retrying"',1,1,'"job"',150994944,'["retrying",1735693200.0,1735693200.0,0.0,1,"a","crashed","Traceback (most recent call last):\n  File \"f2.py\", line 7, in <lambda>\n    [a]=nodes.start(\"a\", lambda id,s: fail() if id==\"retrying\" else (\"continue\",(s or 0)+1), interval=\"1h\", retries=1, backoff=\"10s\")\n                                      ^^^^^^\n  File \"tests/tasks/kit.py\", line 30, in fail\n    raise ValueError(\"boom\")\nValueError: boom\n"]');
INSERT INTO "tasc_run" VALUES('"tasc"','"job"	"bounded"',0,2,'"job"',150994945,'["bounded",1735693200.0,1735693200.0,0.0,1,"a","ok",null]');
CREATE TABLE tasc_run_ended (
        namespace TEXT NOT NULL, task TEXT  NOT NULL, ended DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (namespace, task));
CREATE TABLE tasc_session (
        namespace TEXT NOT NULL, id TEXT NOT NULL, expires DOUBLE PRECISION NOT NULL,
        cursor BIGINT NOT NULL, holds_lock BOOLEAN NOT NULL,
        PRIMARY KEY (namespace, id));
CREATE INDEX tasc_run_newest
        ON tasc_run (namespace, scheduler, failed, position) WHERE position >= 0;
CREATE INDEX tasc_run_oldest ON tasc_run_ended (namespace, ended);
COMMIT;
